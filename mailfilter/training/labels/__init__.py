"""Label resolution: votes, confirmation by a second labeler, and screening of weak labels."""
