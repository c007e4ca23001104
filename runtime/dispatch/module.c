#include "dispatch.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "framefuse.runtime._dispatch",
    .m_doc = "The frame hook, the guard checks and the call of a compiled function.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__dispatch(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL)
        return NULL;
    if (init_values(module) < 0 || init_arrays(module) < 0 || init_float_errors(module) < 0 ||
        init_cache(module) < 0 || init_hook(module) < 0 ||
        PyModule_AddType(module, &ProgramType) < 0 || PyModule_AddType(module, &CompiledType) < 0)
        Py_CLEAR(module);
    return module;
}
