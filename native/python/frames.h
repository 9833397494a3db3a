// Reads Python frames: another thread's with the GIL, and the calling thread's even without it.
//
// That is safe because a thread's frames stand still, and keep their code alive, while the thread
// is in native code. This is the only file that knows CPython's private layouts, which are C.
#pragma once

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  PyCodeObject* code;  // borrowed
  int offset;          // of the current instruction, in bytes
  void* frame;
} TorchkeelFrame;

// Innermost first. Returns how many were stored.
size_t torchkeel_read_frames(PyThreadState* thread, TorchkeelFrame* frames, size_t capacity);

// Borrowed. For a method, it is `self`.
PyObject* torchkeel_first_argument(const TorchkeelFrame* frame);

#ifdef __cplusplus
}
#endif
