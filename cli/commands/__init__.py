"""Each command's options. It imports its work only when it runs, so `--help` is quick."""
