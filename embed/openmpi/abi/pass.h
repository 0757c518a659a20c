/* One pass over interface.def. The includer defines the macros that it has a use for, and all are undefined after. */
#ifndef STRUCT
#define STRUCT(type)
#endif
#ifndef CLASS
#define CLASS STRUCT
#endif
#ifndef PREFIX
#define PREFIX STRUCT
#endif
#ifndef END
#define END
#endif
#ifndef NESTED
#define NESTED(structure, type, name, path)
#endif
#ifndef OBJECT
#define OBJECT(type, name)
#endif
#ifndef FUNCTION
#define FUNCTION(result, name, arguments)
#endif
#ifndef OPTIONAL
#define OPTIONAL(result, name, arguments)
#endif
#define CONSTANT(name)
#define FIELD(structure, type, name) NESTED(structure, type, name, name)
#define VARIABLE OBJECT

#include "interface.def"

#undef CONSTANT
#undef STRUCT
#undef CLASS
#undef PREFIX
#undef END
#undef FIELD
#undef NESTED
#undef OBJECT
#undef VARIABLE
#undef FUNCTION
#undef OPTIONAL
