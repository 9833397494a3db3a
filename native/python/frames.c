#define Py_BUILD_CORE_MODULE
#include "python/frames.h"

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#include <internal/pycore_stackref.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define INNERMOST(thread) ((thread)->current_frame)
#define CODE(frame) _PyFrame_GetCode(frame)
#else
#define INNERMOST(thread) ((thread)->cframe->current_frame)
#define CODE(frame) ((frame)->f_code)
#endif

size_t torchkeel_read_frames(PyThreadState* thread, TorchkeelFrame* frames, size_t capacity) {
  size_t count = 0;
  if (!thread) return 0;
#if PY_VERSION_HEX >= 0x030B0000
  for (_PyInterpreterFrame* f = INNERMOST(thread); f && count < capacity; f = f->previous) {
    if (_PyFrame_IsIncomplete(f)) continue;
    const int offset = _PyInterpreterFrame_LASTI(f) * (int)sizeof(_Py_CODEUNIT);
    frames[count++] = (TorchkeelFrame){CODE(f), offset, f};
  }
#else
  for (PyFrameObject* f = thread->frame; f && count < capacity; f = f->f_back) {
    frames[count++] = (TorchkeelFrame){f->f_code, f->f_lasti * (int)sizeof(_Py_CODEUNIT), f};
  }
#endif
  return count;
}

PyObject* torchkeel_first_argument(const TorchkeelFrame* frame) {
  if (frame->code->co_argcount == 0) return NULL;
#if PY_VERSION_HEX >= 0x030E0000
  const _PyStackRef first = ((_PyInterpreterFrame*)frame->frame)->localsplus[0];
  return PyStackRef_IsNull(first) ? NULL : PyStackRef_AsPyObjectBorrow(first);
#elif PY_VERSION_HEX >= 0x030B0000
  return ((_PyInterpreterFrame*)frame->frame)->localsplus[0];
#else
  return ((PyFrameObject*)frame->frame)->f_localsplus[0];
#endif
}
