"""A script that compiles the grammar on its input, and prints the bytes that took, or dies if too costly.

llguidance cannot be interrupted, and its own limits miss some schemas: 200 patterns under one `allOf` keep it
busy for minutes, and a chain of 3,000 references overflows the stack, which ends the process.
"""

import contextlib
import os
import sys
import threading
import time

MAX_SECONDS = 1.0  # of this process's CPU time, so that a busy machine causes no refusal
MAX_BYTES = 64 << 20  # including Python's own 10 MiB or so
_STACK_BYTES = 1 << 20  # well under the stack of any thread that will compile the grammar again
STARTED = b"started"


def _peak_bytes() -> int:
    """0 where the system does not tell. On Linux, `getrusage` would count the parent's peak too."""
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        return sum(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM:"))
    return 0


def main() -> None:
    sys.path.append(sys.argv[1])
    import llguidance

    grammar = sys.stdin.buffer.read().decode()
    os.write(1, STARTED)
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))  # in case this thread never gets the GIL back
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    threading.stack_size(_STACK_BYTES)
    llguidance.LLMatcher.validate_grammar('start: %json {"type": "object"}')  # pages in the library's code
    before = _peak_bytes()
    compiling = threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=(grammar,))
    deadline = time.process_time() + MAX_SECONDS
    compiling.start()
    while compiling.is_alive() and time.process_time() < deadline:
        compiling.join(0.02)
    unfinished = compiling.is_alive()
    os.write(1, b"%d" % (_peak_bytes() - before))
    os._exit(unfinished)


if __name__ == "__main__":
    main()
