// A pass-through FUSE file system with the limitations of network and object-store mounts. Its
// locks are local to each mount, and it has no hard links.
//
// Usage: passthrough_fs SOURCE MOUNT_POINT [LIMITATION...]
#define _GNU_SOURCE
#define FUSE_USE_VERSION 31

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse3/fuse.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static char** limitations;

static bool has_limitation(const char* name) {
  for (char** limitation = limitations; *limitation != nullptr; ++limitation) {
    if (strcmp(*limitation, name) == 0) return true;
  }
  return false;
}

// The working directory is SOURCE.
static const char* to_relative(const char* path) { return path[1] == '\0' ? "." : path + 1; }

static int to_result(long value) { return value < 0 ? -errno : (int)value; }

static void* handle_init(struct fuse_conn_info*, struct fuse_config* config) {
  const double cache_seconds = has_limitation("lookup_cache") ? 30 : 0;
  config->negative_timeout = config->entry_timeout = config->attr_timeout = cache_seconds;
  config->use_ino = 1;
  return nullptr;
}

static int handle_getattr(const char* path, struct stat* status, struct fuse_file_info* file) {
  return to_result(file != nullptr ? fstat((int)file->fh, status)
                                   : lstat(to_relative(path), status));
}

static int handle_readdir(const char* path, void* buffer, fuse_fill_dir_t add_entry, off_t,
                          struct fuse_file_info*, enum fuse_readdir_flags) {
  DIR* directory = opendir(to_relative(path));
  if (directory == nullptr) return -errno;
  for (const struct dirent* entry; (entry = readdir(directory)) != nullptr;) {
    const struct stat status = {.st_ino = entry->d_ino};
    add_entry(buffer, entry->d_name, &status, 0, 0);
  }
  return closedir(directory);
}

static int handle_create(const char* path, mode_t mode, struct fuse_file_info* file) {
  const int fd = open(to_relative(path), file->flags & ~O_DIRECT, mode);
  file->fh = fd;
  return fd < 0 ? -errno : 0;
}

static int handle_open(const char* path, struct fuse_file_info* file) {
  return handle_create(path, 0, file);
}

static int handle_read(const char*, char* buffer, size_t size, off_t offset,
                       struct fuse_file_info* file) {
  return to_result(pread((int)file->fh, buffer, size, offset));
}

static int handle_write(const char*, const char* buffer, size_t size, off_t offset,
                        struct fuse_file_info* file) {
  if (has_limitation("sequential_writes") && offset != lseek((int)file->fh, 0, SEEK_END))
    return -EINVAL;
  return to_result(pwrite((int)file->fh, buffer, size, offset));
}

static int handle_rename(const char* from, const char* to, unsigned flags) {
  struct stat status;
  if (flags != 0) return -EINVAL;
  if (has_limitation("no_rename")) return -ENOSYS;
  if (has_limitation("no_directory_rename") && lstat(to_relative(from), &status) == 0 &&
      S_ISDIR(status.st_mode)) {
    return -EMFILE;  // As in gcsfuse.
  }
  return to_result(rename(to_relative(from), to_relative(to)));
}

static int handle_fsyncdir(const char*, int, struct fuse_file_info*) {
  return has_limitation("no_directory_sync") ? -EOPNOTSUPP : 0;
}

static int handle_truncate(const char* path, off_t size, struct fuse_file_info*) {
  return to_result(truncate(to_relative(path), size));
}

static int handle_chmod(const char* path, mode_t mode, struct fuse_file_info*) {
  return to_result(chmod(to_relative(path), mode));
}

static int handle_utimens(const char* path, const struct timespec times[2],
                          struct fuse_file_info*) {
  return to_result(utimensat(AT_FDCWD, to_relative(path), times, 0));
}

static int handle_mkdir(const char* path, mode_t mode) {
  return to_result(mkdir(to_relative(path), mode));
}
static int handle_unlink(const char* path) { return to_result(unlink(to_relative(path))); }
static int handle_rmdir(const char* path) { return to_result(rmdir(to_relative(path))); }
static int handle_statfs(const char*, struct statvfs* status) {
  return to_result(statvfs(".", status));
}
static int handle_release(const char*, struct fuse_file_info* file) { return close((int)file->fh); }

int main(int argc, char** argv) {
  static const struct fuse_operations operations = {
      .init = handle_init,
      .getattr = handle_getattr,
      .readdir = handle_readdir,
      .create = handle_create,
      .open = handle_open,
      .read = handle_read,
      .write = handle_write,
      .rename = handle_rename,
      .fsyncdir = handle_fsyncdir,
      .truncate = handle_truncate,
      .chmod = handle_chmod,
      .utimens = handle_utimens,
      .mkdir = handle_mkdir,
      .unlink = handle_unlink,
      .rmdir = handle_rmdir,
      .statfs = handle_statfs,
      .release = handle_release,
  };
  if (argc < 3 || chdir(argv[1]) != 0) return 2;
  limitations = argv + 3;
  struct fuse_args arguments = FUSE_ARGS_INIT(1, argv);
  struct fuse* fuse = fuse_new(&arguments, &operations, sizeof(operations), nullptr);
  if (fuse == nullptr || fuse_mount(fuse, argv[2]) != 0) return 1;
  fuse_set_signal_handlers(fuse_get_session(fuse));
  puts("mounted");
  fflush(stdout);
  fuse_loop(fuse);
  fuse_unmount(fuse);
  return 0;
}
