"""PDF files and QR codes. Only the child process imports `pdf`, `images` and `drawings`, which load native code."""
