/* Unpacks the rest of this file into the cache folder, once, and then becomes the Python that is in it.
 * No process stays in between, so signals, the terminal and the exit status need no passing on. */
#include "launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define DAMAGED "This file is damaged or incomplete.\nDownload or copy it again."
#define ELSEWHERE "Set SNUGLLM_HOME to a folder where you can write and run programs."
#define MORE_ROOM "Free some space, or set SNUGLLM_HOME to a folder on another disk."

void fail(int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    fputs("Error: ", stderr);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
    exit(status);
}

char *join(const char *folder, const char *name) {
    char *path;
    if (asprintf(&path, "%s/%s", folder, name) < 0) fail(1, "There is no memory left.");
    return path;
}

static int open_self(struct trailer *trailer) {
    int file = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    if (file < 0) file = open((const char *)getauxval(AT_EXECFN), O_RDONLY | O_CLOEXEC);
    if (file < 0) fail(2, "This file cannot read itself: %s.\nMake it readable.", strerror(errno));
    if (lseek(file, -(off_t)sizeof *trailer, SEEK_END) < 0 ||
        read(file, trailer, sizeof *trailer) != sizeof *trailer || memcmp(trailer->mark, "snugllm1", 8) ||
        trailer->folder[sizeof trailer->folder - 1])
        fail(2, DAMAGED);
    return file;
}

static _Noreturn void cannot_unpack(const char *root, int error) {
    if (error == EBADMSG) fail(2, DAMAGED);
    bool full = error == ENOSPC || error == EDQUOT;
    fail(full ? 1 : 2, "Cannot unpack into %s: %s.\n%s", root, strerror(error), full ? MORE_ROOM : ELSEWHERE);
}

static uint64_t free_bytes(const char *root) {
    struct statvfs disk;
    if (statvfs(root, &disk)) return UINT64_MAX;
    if (disk.f_flag & ST_NOEXEC) fail(2, "%s is on a disk that is mounted noexec.\n" ELSEWHERE, root);
    return disk.f_blocks ? (uint64_t)disk.f_bavail * disk.f_frsize : UINT64_MAX; /* some do not say */
}

static void install(int file, const struct trailer *trailer, const char *root, const char *version) {
    int lock = make_folders(root) ? open(join(root, "lock"), O_RDWR | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (lock < 0) cannot_unpack(root, errno);
    /* On a disk without locks each launch unpacks for itself, the first to finish wins, and none prunes. */
    bool alone = !flock(lock, LOCK_EX);
    if (hold(version)) return;
    if (alone) prune(root, true);
    if (alone && free_bytes(root) < trailer->unpacked_bytes) prune(root, false);
    uint64_t room = free_bytes(root);
    if (room < trailer->unpacked_bytes)
        fail(1, "Unpacking takes %llu MiB in %s, which has %llu MiB free.\n" MORE_ROOM,
             (unsigned long long)(trailer->unpacked_bytes >> 20), root, (unsigned long long)(room >> 20));

    char *partial = join(root, "llm-partial-XXXXXX");
    if (!mkdtemp(partial)) cannot_unpack(root, errno);
    int error = unpack(file, trailer, partial);
    if (!error) {
        mark_whole(partial);
        error = rename(partial, version) ? errno : 0;
    }
    if (error) remove_tree(partial);
    if (!hold(version)) cannot_unpack(root, error ? error : errno);
}

/* `-I` would not reach the Pythons that snugllm starts. */
static void forget_other_pythons(void) {
    char **kept = environ;
    for (char **each = environ; *each; each++)
        if (strncmp(*each, "PYTHON", 6) && strncmp(*each, "__PYVENV_", 9)) *kept++ = *each;
    *kept = NULL;
    setenv("PYTHONNOUSERSITE", "1", 1);
}

int main(int count, char **given) {
    struct trailer trailer;
    int file = open_self(&trailer);
    char *root = join(cache_folder(), "binary"), *version = join(root, trailer.folder);
    if (!hold(version)) install(file, &trailer, root, version);

    char **arguments = calloc(count + 4, sizeof *arguments);
    if (!arguments) fail(1, "There is no memory left.");
    arguments[0] = join(version, "bin/python");
    arguments[1] = "-I";
    arguments[2] = join(version, "start.py");
    memcpy(arguments + 3, given, count * sizeof *given);
    forget_other_pythons();
    char *python = join(version, "bin/llm"); /* a link, which gives the process its name */
    execv(python, arguments);

    int error = errno;
    if (access(python, F_OK)) fail(2, "Files are missing from %s.\nDelete it, and start again.", version);
    if (error == ENOENT) fail(2, "This file needs a Linux with glibc.\nInstall snugllm as a Python package.");
    fail(2, "Cannot run %s: %s.\n" ELSEWHERE, python, strerror(error));
}
