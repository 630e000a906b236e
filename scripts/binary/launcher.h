/* The head of the single file. `archive.py` writes what these structures read. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct trailer {
    char folder[48];
    uint64_t offset, unpacked_bytes;
    char mark[8];
};

struct entry {
    uint32_t mode, name_bytes; /* a mode of 0 ends the entries */
    uint64_t size_bytes;
};

/* launcher.c */
_Noreturn void fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
char *join(const char *folder, const char *name);

/* folders.c */
char *cache_folder(void);
bool make_folders(const char *path);
bool hold(const char *version);
void mark_whole(const char *version);
void prune(const char *root, bool keep_latest);
void remove_tree(const char *path);

/* unpack.c: returns 0 or an errno, which is EBADMSG if the file is damaged. */
int unpack(int file, const struct trailer *trailer, const char *folder);

/* decompress.c: the next bytes of the entries, and whether all so far has passed its checksum. */
bool decompress(int file, void *out, size_t size_bytes);
bool verified(int file);
