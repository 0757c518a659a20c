/* Compiled to assembly with the host's own headers, this checks interface.def against them. Each line of the table of
 * layouts then stands in the assembly, after "@@". Nothing is run, so it works across architectures. */
#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/datatype/ompi_datatype_internal.h"
#include "ompi/errhandler/errcode.h"
#include "ompi/mca/bml/base/base.h"
#include "ompi/mca/coll/base/coll_base_functions.h"
#include "ompi/mca/coll/base/coll_base_util.h"
#include "ompi/mca/coll/base/coll_tags.h"
#include "ompi/mca/osc/osc.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/mca/pml/base/pml_base_bsend.h"
#include "ompi/message/message.h"
#include "ompi/op/op.h"
#include "ompi/runtime/mpiruntime.h"
#include "ompi/runtime/params.h"
#include "ompi/win/win.h"
#include "opal/datatype/opal_datatype_internal.h"
#include "opal/mca/base/mca_base_pvar.h"
#include "opal/runtime/opal_params.h"

#if OMPI_MAJOR_VERSION >= 5
#include "opal/mca/accelerator/base/base.h"
#include "opal/mca/pmix/pmix-internal.h"
#else
#include "opal/mca/pmix/pmix.h"
#include "opal/util/opal_environ.h"
#include "orte/mca/schizo/schizo.h"
#include "orte/runtime/orte_globals.h"
#endif

extern const char ompi_version_string[];
extern struct ompi_predefined_datatype_t ompi_mpi_unavailable;

#define PRINT(name, value) __asm__("\n@@ " name " %c0" : : "i"((long)(value)));
#define MEMBER(structure, path) (((structure *)0)->path)
#define SAME(one, other) __builtin_types_compatible_p(__typeof__(one), __typeof__(other))
/* Data needs only the same size, and a pointer to a function the same arguments. */
#define FITS(theirs, type) (sizeof(theirs) == sizeof(type) && (!IS_CODE(type) || SAME(theirs, type)))
#define IS_CODE(type) (__builtin_strstr(#type, "(*)") != NULL)

#define CONSTANT(name) PRINT(#name, name)
#define STRUCT(type) PRINT("SIZE_" #type, sizeof(type))
#define CLASS(type) STRUCT(type) PRINT("CLASS_" #type, sizeof(type))
#define PREFIX(type)
#define END
#define NESTED(structure, type, name, path)                                                                            \
    _Static_assert(FITS(MEMBER(structure, path), type), #structure "." #path " has another type");                     \
    PRINT("AT_" #structure "_" #name, offsetof(structure, path))
#define FIELD(structure, type, name) NESTED(structure, type, name, name)
#define OBJECT(type, name) (void)&name;
#define VARIABLE(type, name) _Static_assert(sizeof name == sizeof(type), #name " has another type");
#define FUNCTION(result, name, arguments) _Static_assert(SAME(name, result arguments), #name " has another type");
#define OPTIONAL(result, name, arguments)

void probe(void)
{
#include "interface.def"
}
