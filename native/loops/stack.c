// A `for` loop keeps its iterator on the frame's value stack, which Python code can't reach.
// The stack's height is known only while a trace function runs for that frame.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <frameobject.h>

#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
typedef _PyStackRef Slot;
#define BOTTOM(frame) _PyFrame_Stackbase((frame)->f_frame)
#define TOP(frame) ((frame)->f_frame->stackpointer)
#define IS_OBJECT(slot) (!PyStackRef_IsNull(slot) && !PyStackRef_IsTaggedInt(slot))
#define OBJECT(slot) PyStackRef_AsPyObjectBorrow(slot)
#define NEW_SLOT(object) PyStackRef_FromPyObjectNew(object)
#define RELEASE(slot) PyStackRef_CLOSE(slot)
#else
typedef PyObject* Slot;
#if PY_VERSION_HEX >= 0x030B0000
#define BOTTOM(frame) _PyFrame_Stackbase((frame)->f_frame)
#define TOP(frame) ((frame)->f_frame->localsplus + (frame)->f_frame->stacktop)
#else
#define BOTTOM(frame) ((frame)->f_valuestack)
#define TOP(frame) ((frame)->f_valuestack + (frame)->f_stackdepth)
#endif
#define IS_OBJECT(slot) ((slot) != NULL)
#define OBJECT(slot) (slot)
#define NEW_SLOT(object) Py_NewRef(object)
#define RELEASE(slot) Py_DECREF(slot)
#endif

static Slot* find(PyFrameObject* frame, int depth) {
  if (depth >= 0 && depth < TOP(frame) - BOTTOM(frame)) {
    Slot* slot = TOP(frame) - 1 - depth;
    if (IS_OBJECT(*slot)) return slot;
  }
  PyErr_SetString(PyExc_LookupError, "the frame's stack holds nothing there");
  return NULL;
}

static PyObject* peek(PyObject* Py_UNUSED(module), PyObject* arguments) {
  PyFrameObject* frame;
  int depth;
  if (!PyArg_ParseTuple(arguments, "O!i", &PyFrame_Type, &frame, &depth)) return NULL;
  Slot* slot = find(frame, depth);
  return slot ? Py_NewRef(OBJECT(*slot)) : NULL;
}

static PyObject* replace_top(PyObject* Py_UNUSED(module), PyObject* arguments) {
  PyFrameObject* frame;
  PyObject* object;
  if (!PyArg_ParseTuple(arguments, "O!O", &PyFrame_Type, &frame, &object)) return NULL;
  Slot* slot = find(frame, 0);
  if (!slot) return NULL;
  Slot old = *slot;
  *slot = NEW_SLOT(object);
  RELEASE(old);
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"peek", peek, METH_VARARGS, NULL}, {"replace_top", replace_top, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_stack", .m_methods = functions};

PyMODINIT_FUNC PyInit__stack(void) { return PyModuleDef_Init(&definition); }
