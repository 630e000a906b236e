/* From entries to files. */
#include "launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

/* Linux may cache a file in blocks as large as its writes, and counts a mapped block as resident whole.
   Writes of 1 MiB made LLVM's library take 30 MiB more of the plan. */
#define MOST_WRITE_BYTES (64 << 10)

static char buffer[1 << 20];
static uint64_t done_bytes, total_bytes;
static int shown = -1; /* percent */
static bool on_terminal;

static void advance(size_t size_bytes) {
    done_bytes += size_bytes;
    int percent = done_bytes * 100 / (total_bytes + 1);
    if (on_terminal && percent != shown) fprintf(stderr, "\rUnpacking, this once: %d%%", shown = percent);
}

static int fill(int file, int out, uint64_t left_bytes) {
    while (left_bytes) {
        size_t size_bytes = left_bytes < sizeof buffer ? left_bytes : sizeof buffer;
        if (!decompress(file, buffer, size_bytes)) return EBADMSG;
        for (ssize_t at = 0, written; at < size_bytes; at += written)
            if ((written = write(out, buffer + at, MIN(size_bytes - at, MOST_WRITE_BYTES))) < 0) return errno;
        /* The disk works while we do, which leaves little for the sync at the end. */
        if (size_bytes == sizeof buffer) sync_file_range(out, 0, 0, SYNC_FILE_RANGE_WRITE);
        left_bytes -= size_bytes;
        advance(size_bytes);
    }
    return 0;
}

static bool read_path(int file, char *path, uint64_t size_bytes) {
    if (size_bytes >= PATH_MAX || !decompress(file, path, size_bytes)) return false;
    path[size_bytes] = 0;
    return *path != '/' && !strstr(path, "../"); /* the checksum comes too late to stop a stray write */
}

static int create(int file, int folder, const struct entry *entry) {
    char name[PATH_MAX], target[PATH_MAX];
    if (!read_path(file, name, entry->name_bytes)) return EBADMSG;
    if (S_ISDIR(entry->mode)) return mkdirat(folder, name, 0755) && errno != EEXIST ? errno : 0;
    if (S_ISLNK(entry->mode))
        return !read_path(file, target, entry->size_bytes) ? EBADMSG : symlinkat(target, folder, name) ? errno : 0;
    if (!S_ISREG(entry->mode)) return EBADMSG;
    int out = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL, entry->mode & 0755);
    if (out < 0) return errno == ENOENT ? EBADMSG : errno;
    int error = fill(file, out, entry->size_bytes);
    return close(out) && !error ? errno : error;
}

int unpack(int file, const struct trailer *trailer, const char *path) {
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC), error = 0;
    if (folder < 0 || lseek(file, trailer->offset, SEEK_SET) < 0) return errno;
    total_bytes = trailer->unpacked_bytes;
    on_terminal = isatty(STDERR_FILENO);
    for (struct entry entry = {.mode = 1}; !error && entry.mode;) {
        if (!decompress(file, &entry, sizeof entry)) error = EBADMSG;
        else if (entry.mode) error = create(file, folder, &entry);
        else if (!verified(file)) error = EBADMSG;
    }
    if (shown >= 0) fprintf(stderr, "\r%26s\r", "");
    return error;
}
