require "vnd.dovecot.filter";

# If the program fails, Dovecot keeps the message unchanged.
filter "mailfilter-tag";
