"""The `llm` command's entry point."""

import atexit
import gc
import sys


def main() -> None:
    if sys.argv[1:2] == ["doctor"] and "--verify" not in sys.argv:
        # It is over in a moment, of which a fifth would go on searching what it has imported for garbage.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    try:
        from .cli.main import run

        run()
    except KeyboardInterrupt:  # even during the imports
        sys.exit(130)


if __name__ == "__main__":
    main()
