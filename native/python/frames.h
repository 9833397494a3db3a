// Reads the calling thread's Python frames without the GIL.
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
} TorchkeelFrame;

// Innermost first. Returns how many were stored.
size_t torchkeel_read_frames(TorchkeelFrame* frames, size_t capacity);

#ifdef __cplusplus
}
#endif
