/* The entries are a run of zstd frames, each with a checksum. */
#include "launcher.h"

#include <unistd.h>
#include <zstd.h>

static char buffer[1 << 17];
static ZSTD_inBuffer input = {buffer, 0, 0};
static size_t pending; /* 0 at the end of a frame */

static bool step(int file, ZSTD_outBuffer *output) {
    static ZSTD_DStream *stream;
    if (!stream && !(stream = ZSTD_createDStream())) fail(1, "There is no memory left.");
    if (input.pos == input.size) { /* the trailer follows the last frame, so a whole file never runs out */
        ssize_t size_bytes = read(file, buffer, sizeof buffer);
        if (size_bytes <= 0) return false;
        input = (ZSTD_inBuffer){buffer, size_bytes, 0};
    }
    pending = ZSTD_decompressStream(stream, output, &input);
    if (ZSTD_getErrorCode(pending) == ZSTD_error_memory_allocation) fail(1, "There is no memory left.");
    return !ZSTD_isError(pending);
}

bool decompress(int file, void *out, size_t size_bytes) {
    for (ZSTD_outBuffer output = {out, size_bytes, 0}; output.pos < size_bytes;)
        if (!step(file, &output)) return false;
    return true;
}

bool verified(int file) {
    char surplus;
    for (ZSTD_outBuffer output = {&surplus, 1, 0}; pending;)
        if (!step(file, &output) || output.pos) return false;
    return true;
}
