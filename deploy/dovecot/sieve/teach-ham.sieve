require ["copy", "environment", "imapsieve", "special-use", "variables", "vnd.dovecot.pipe"];

# mbsync and some Outlook versions move a message by uploading it again, which names no source folder.
# An upload is known to come from Junk only if it has the tag that junk.sieve files by.
if allof (environment :is "imap.cause" "APPEND", not header :is "X-Spam-Flag" "YES") {
    stop;
}

# Emptying Junk moves its contents to Trash, and filing it elsewhere as spam is no correction either.
# Mail clients often create folders without a special-use attribute, so common names are matched too.
if environment :matches "imap.mailbox" "*" {
    set "folder" "${1}";
}
if anyof (
    specialuse_exists "${folder}" "\\Trash",
    specialuse_exists "${folder}" "\\Junk",
    string :matches ["${folder}"] [
        "*Trash*", "*Deleted*", "Bin", "*已删除*", "*已刪除*", "*废纸篓*", "*垃圾*",
        "Junk*", "Spam*", "INBOX?Junk*", "INBOX?Spam*"
    ]
) {
    stop;
}
pipe :copy :try "mailfilter-teach" ["--ham"];
