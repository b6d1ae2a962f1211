require ["copy", "vnd.dovecot.pipe"];

pipe :copy :try "mailfilter-teach" ["--spam"];
