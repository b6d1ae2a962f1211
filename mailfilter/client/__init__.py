"""The fast path of `filter` and `train -` to a running daemon. Slow imports are deferred until that path fails."""
