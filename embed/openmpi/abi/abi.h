/* Open MPI's internal interface, declared from a table of layouts in place of its headers. The compiler is given that
 * table with `-include`.
 *
 *   interface.def  what is used of the host
 *   probe.c        makes a table from real headers
 *   object.c       the host's objects and components
 *   check.c        whether the table fits the library that has loaded us
 */
#ifndef ESTAFET_ABI_H
#define ESTAFET_ABI_H

#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define COLD __attribute__((cold, noinline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define CONTAINER(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define EXPORTED __attribute__((visibility("default")))

/* Types of which only addresses are used. */
typedef struct mca_base_module_t mca_base_module_t;
typedef struct mca_base_var_enum_t mca_base_var_enum_t;
typedef struct opal_cmd_line_t opal_cmd_line_t;
typedef struct opal_convertor_t opal_convertor_t;
typedef struct opal_hash_table_t opal_hash_table_t;
typedef struct opal_info_t opal_info_t;
typedef struct opal_list_t opal_list_t;
struct mca_pml_comm_t;

/* The first pass names the structures. */
#define STRUCT(type) typedef union type type;
#include "pass.h"

/* It begins with the fields of the other. */
typedef opal_proc_t ompi_proc_t;

/* In the second, each becomes a union of its fields, and each field has the bytes before it as padding. So they are
 * filled in by assignment: an initializer would set only one. Symbols are weak, so that any Open MPI can load us and be
 * told why it does not fit. */
#define HOST extern __attribute__((weak, visibility("default")))
#define STRUCT(type)                                                                                                   \
    union type {                                                                                                       \
        char all_bytes[SIZE_##type];
#define CLASS(type)                                                                                                    \
    HOST opal_class_t type##_class;                                                                                    \
    STRUCT(type)
#define PREFIX(type) union type {
#define END                                                                                                            \
    }                                                                                                                  \
    ;
#define NESTED(structure, type, name, path)                                                                            \
    struct {                                                                                                           \
        char before_##name[AT_##structure##_##name];                                                                   \
        __typeof__(type) name;                                                                                         \
    };
#define OBJECT(type, name) HOST __typeof__(type) name;
#define FUNCTION(result, name, arguments) HOST result name arguments;
#define OPTIONAL FUNCTION
#include "pass.h"

#if OMPI_MAJOR_VERSION >= 5
#define ompi_process_info opal_process_info
#else
#define ompi_process_info orte_process_info
#endif

#define MPI_COMM_WORLD (&ompi_mpi_comm_world)
#define MPI_IN_PLACE ((void *)1)
#define MPI_MESSAGE_NULL (&ompi_message_null)
#define MPI_REQUEST_NULL (&ompi_request_null)
#define MPI_STATUS_IGNORE ((ompi_status_public_t *)NULL)
#define REQUEST_PENDING ((void *)0)
#define REQUEST_COMPLETED ((void *)1)

#pragma GCC visibility push(hidden)

/* object.c */

/* Makes `class` a subclass of `parent`, whose objects have `size` bytes. */
void define_class(opal_class_t *class, const char *name, opal_class_t *parent, size_t size,
                  void (*destruct)(opal_object_t *));
/* Null without memory. */
void *allocate_zeroed(size_t size);
/* Zeroed before its constructors run, with room for `size` bytes if its class has fewer. Null without memory. */
void *new_object(opal_class_t *class, size_t size);
void delete_object(void *object);
/* With keys of 64 bits. */
opal_hash_table_t *new_hash_table(void);
/* As the component called "estafet" of that version of a framework. */
void name_component(mca_base_component_t *component, const char *project, const char *framework, int major, int minor);
/* Runs the request's callback, marks it complete, and wakes a thread that waits for it in the host's own way. */
void complete_request(ompi_request_t *request);

/* check.c. Each returns null, or what is wrong. */

const char *check_library(void);
/* These objects exist once the host enables its PML. */
const char *check_predefined_objects(void);

#pragma GCC visibility pop

ALWAYS_INLINE void retain(void *object)
{
    int32_t *count = &((opal_object_t *)object)->obj_reference_count;
    /* Relaxed: the caller holds a reference already. */
    if (opal_uses_threads) __atomic_add_fetch(count, 1, __ATOMIC_RELAXED);
    else ++*count;
}

ALWAYS_INLINE void release(void *object)
{
    int32_t *count = &((opal_object_t *)object)->obj_reference_count;
    /* Acquire and release, with every other holder's release. */
    if ((opal_uses_threads ? __atomic_sub_fetch(count, 1, __ATOMIC_ACQ_REL) : --*count) == 0) delete_object(object);
}

/* Relaxed: whoever goes on to read the status has a fence first. */
ALWAYS_INLINE bool is_complete(const ompi_request_t *request)
{
    return __atomic_load_n(&request->req_complete, __ATOMIC_RELAXED) == REQUEST_COMPLETED;
}

ALWAYS_INLINE opal_process_name_t process_name(uint32_t job, uint32_t rank)
{
    opal_process_name_t name;
    name.jobid = job;
    name.vpid = rank;
    return name;
}

/* A member that the host has made no object for has its name in place of a pointer, shifted round a set low bit. */
ALWAYS_INLINE const ompi_proc_t *existing_member(const ompi_group_t *group, int rank)
{
    const ompi_proc_t *proc = group->grp_proc_pointers[rank];
    return (uintptr_t)proc & 1 ? NULL : proc;
}

ALWAYS_INLINE opal_process_name_t member_name(const ompi_group_t *group, int rank)
{
    const uintptr_t bits = (uintptr_t)group->grp_proc_pointers[rank];
    if (!(bits & 1)) return ((const ompi_proc_t *)bits)->proc_name;
    return process_name((uint32_t)((bits & 0xffff0000) | (bits & 0xffff) >> 1), (uint32_t)(bits >> 32));
}

/* The host makes the objects of local processes at start-up, so null is remote. */
ALWAYS_INLINE bool is_on_this_host(const ompi_proc_t *proc)
{
    return proc != NULL && (proc->proc_flags & OPAL_PROC_ON_HOST);
}

#endif
