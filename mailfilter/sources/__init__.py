"""Mail sources: message files, Maildirs, mboxes and IMAP folders. Reading never modifies them."""
