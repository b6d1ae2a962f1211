"""One module per user action. The commands and the web pages only parse input and display results."""
