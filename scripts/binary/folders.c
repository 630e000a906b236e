/* The unpacked versions. A whole one has a file `in-use`: its time is that of the last start, and every
 * running process has a shared lock on it. */
#include "launcher.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *home(void) {
    if (setting("HOME")) return setting("HOME");
    FILE *users = fopen("/etc/passwd", "re"); /* a static program cannot use getpwuid */
    for (struct passwd *user; users && (user = fgetpwent(users));)
        if (user->pw_uid == getuid()) return user->pw_dir;
    fail(2, "HOME is not set, so there is nowhere to unpack.\nSet HOME or SNUGLLM_HOME.");
}

/* As in engine/home.py. */
char *cache_folder(void) {
    const char *ours = setting("SNUGLLM_HOME"), *shared = setting("XDG_CACHE_HOME");
    if (ours && ours[0] == '~' && (!ours[1] || ours[1] == '/')) ours = join(home(), ours + 1 + !!ours[1]);
    char *folder = ours                       ? join(ours, "cache")
                   : shared && *shared == '/' ? join(shared, "snugllm")
                                              : join(home(), ".cache/snugllm");
    char *here = *folder == '/' ? NULL : getcwd(NULL, 0);
    return here ? join(here, folder) : folder;
}

bool make_folders(const char *path) {
    char *copy = join(path, "");
    for (char *slash = copy; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        if (access(copy, F_OK) && mkdir(copy, 0777) && errno != EEXIST) return false;
    }
    return true;
}

/* Whether the version is whole. If so it stays, for as long as this process lives. */
bool hold(const char *version) {
    char *path = join(version, "in-use");
    int opened = open(path, O_RDONLY);
    if (opened < 0) return false;
    int mark = fcntl(opened, F_DUPFD, 3); /* never in the place of a closed stdin or stdout */
    close(opened);
    flock(mark, LOCK_SH);
    struct stat held, named;
    if (fstat(mark, &held) || stat(path, &named) || held.st_ino != named.st_ino) { /* pruned meanwhile */
        close(mark);
        return false;
    }
    futimens(mark, NULL);
    return true;
}

void mark_whole(const char *version) {
    mode_t mask = umask(0);
    umask(mask);
    chmod(version, 0755 & ~mask);
    int mark = open(join(version, "in-use"), O_WRONLY | O_CREAT, 0644);
    syncfs(mark); /* or a power cut could leave a whole version of empty files */
    close(mark);
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *place) {
    remove(path);
    return 0;
}

void remove_tree(const char *path) { nftw(path, remove_one, 32, FTW_DEPTH | FTW_PHYS); }

static int is_version(const struct dirent *entry) { return !strncmp(entry->d_name, "llm-", 4); }

/* In nanoseconds, or 0 for what a kill has left half made or half removed. */
static int64_t last_start(const char *version) {
    struct stat mark;
    if (strstr(basename(version), "-partial-") || stat(join(version, "in-use"), &mark)) return 0;
    return mark.st_mtim.tv_sec * INT64_C(1000000000) + mark.st_mtim.tv_nsec;
}

/* Removes each version that is not running. The caller has the root's lock, so none is being unpacked. */
void prune(const char *root, bool keep_latest) {
    struct dirent **entries;
    int count = scandir(root, &entries, is_version, NULL), latest = -1;
    int64_t latest_start = 0;
    for (int i = 0; keep_latest && i < count; i++) {
        int64_t start = last_start(join(root, entries[i]->d_name));
        if (start > latest_start) latest = i, latest_start = start;
    }
    for (int i = 0; i < count; i++) {
        if (i == latest) continue;
        char *version = join(root, entries[i]->d_name), *path = join(version, "in-use");
        int mark = open(path, O_RDWR);
        bool unused = mark < 0 ? errno == ENOENT : !flock(mark, LOCK_EX | LOCK_NB) && !unlink(path);
        if (mark >= 0) close(mark);
        if (unused) remove_tree(version);
    }
}
