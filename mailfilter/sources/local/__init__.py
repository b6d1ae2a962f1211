"""Mail on a local file system: message files, Maildirs and mboxes."""
