"""Each command's options. Its implementation is imported only when it runs, so `--help` is quick."""
