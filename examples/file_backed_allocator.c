// A pluggable allocator that backs large tensors with files, for jobs that are larger than RAM.
// The kernel writes their pages out under pressure, where it would otherwise kill the job.
//
//   cc -O2 -shared -fPIC examples/file_backed_allocator.c -o file_backed.so
//   export TENSOR_DIRECTORY=/scratch
//   torchkeel run --allocator ./file_backed.so:file_alloc:file_free train.py
//
// Put the directory on a disk, not on tmpfs. A forked child shares these tensors with its parent
// rather than getting a copy, so neither should write to one that the other still reads.

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

// Smaller tensors aren't worth a file.
#define SMALLEST_FILE (1 << 20)

static void* give_up(const char* directory) {
  fprintf(stderr, "file_alloc: can't put a tensor in %s: %m\n", directory);
  return NULL;  // which the program sees as torch.OutOfMemoryError
}

void* file_alloc(size_t size, int device, void* queue) {
  (void)device, (void)queue;
  if (size < SMALLEST_FILE) return aligned_alloc(64, size);

  const char* directory = getenv("TENSOR_DIRECTORY");
  if (!directory) directory = "/var/tmp";
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/tensor-XXXXXX", directory);
  const int file = mkstemp(path);
  if (file < 0) return give_up(directory);
  unlink(path);  // the space returns with the mapping, however the process ends

  // With the blocks claimed now, a full disk is an error here and not a SIGBUS later.
  void* data = MAP_FAILED;
  errno = posix_fallocate(file, 0, (off_t)size);
  if (errno == 0) data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) data = give_up(directory);
  close(file);
  return data;
}

void file_free(void* data, size_t size, int device, void* queue) {
  (void)device, (void)queue;
  if (size < SMALLEST_FILE) {
    free(data);
  } else {
    munmap(data, size);
  }
}
