"""The `llm` command's entry point."""

import sys


def main() -> None:
    try:
        from .cli.main import run

        run()
    except KeyboardInterrupt:  # even during the imports
        sys.exit(130)


if __name__ == "__main__":
    main()
