/* Whether the table of layouts that we were built with fits the library that has loaded us. Sizes alone do not prove
 * that, so values that are known are read through it too. No pointer is followed that has not been checked. */
#include "abi.h"

#define TEXT(number) #number
#define SERIES(major, minor) TEXT(major) "." TEXT(minor)
#define BUILT_FOR SERIES(OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION)
#define EXPECT(condition)                                                                                              \
    if (!(condition)) return misfit("`" #condition "` does not hold")

static const char *misfit(const char *why)
{
    static char message[512];
    snprintf(message, sizeof message,
             "this plug-in was built for another layout of Open MPI " BUILT_FOR ", and has been loaded by %s (%s); "
             "start the job through `estafet exec`, which chooses the plug-in or says how to add one, or else build "
             "one with `cargo xtask install --prefix DIR --mpicc PATH`",
             ompi_version_string ? ompi_version_string : "something else", why);
    return message;
}

static const char *check_symbols(void)
{
#define OBJECT(type, name)                                                                                             \
    if (&name == NULL) return misfit("it lacks " #name);
#define FUNCTION(result, name, arguments) OBJECT(, name)
#define CLASS(type)                                                                                                    \
    OBJECT(, type##_class) if (type##_class.cls_sizeof != SIZE_##type) return misfit(#type " has another size");
#include "pass.h"
    return NULL;
}

static const char *check_datatypes(void)
{
    const ompi_datatype_t *pair = &ompi_mpi_double_int, *number = &ompi_mpi_double;
    EXPECT(number->size == sizeof(double) && number->true_lb == 0 && number->true_ub == sizeof(double));
    EXPECT(number->lb == 0 && number->ub == sizeof(double) && number->desc_used == 1);
    EXPECT(number->flags & OPAL_DATATYPE_FLAG_PREDEFINED && number->flags & OPAL_DATATYPE_FLAG_NO_GAPS);
    EXPECT(strncmp(number->name, "MPI_DOUBLE", sizeof number->name) == 0 && number->pml_data == 0);
    EXPECT(number->id > 0 && number->id < ompi_mpi_unavailable.id);
    EXPECT(pair->size == sizeof(double) + sizeof(int) && pair->ub - pair->lb == 2 * sizeof(double));
    return NULL;
}

const char *check_library(void)
{
    if (ompi_version_string == NULL || strncmp(ompi_version_string, BUILT_FOR ".", strlen(BUILT_FOR ".")) != 0)
        return misfit("that is another series");
    const char *problem = check_symbols();
    if (problem != NULL) return problem;
    EXPECT(ompi_process_info.my_name.vpid < ompi_process_info.num_procs);

    if (ompi_use_sparse_group_storage)
        return "Estafet cannot read sparse groups; add `--mca mpi_use_sparse_group_storage 0`";
#if OMPI_MAJOR_VERSION >= 5 && OPAL_ENABLE_FT_MPI
    if (ompi_ftmpi_enabled) return "Estafet cannot revoke communicators; leave out `--with-ft`, or run without Estafet";
#endif
    return NULL;
}

const char *check_predefined_objects(void)
{
    const ompi_communicator_t *comm = &ompi_mpi_comm_null;
    EXPECT(comm->c_my_rank == MPI_PROC_NULL && comm->c_index == 2 && !(comm->c_flags & OMPI_COMM_INTER));
    EXPECT(comm->c_local_group == &ompi_mpi_group_null && comm->c_remote_group == &ompi_mpi_group_null);
    EXPECT(comm->error_handler == &ompi_mpi_errors_are_fatal && comm->c_pml_comm == NULL && comm->c_coll == NULL);
    EXPECT(ompi_mpi_group_null.grp_proc_count == 0 && ompi_mpi_group_null.grp_my_rank == MPI_PROC_NULL);

    const ompi_request_t *request = &ompi_request_null;
    EXPECT(request->req_type == OMPI_REQUEST_NULL && request->req_state == OMPI_REQUEST_INACTIVE);
    EXPECT(is_complete(request) && request->req_comm == MPI_COMM_WORLD && request->req_status.MPI_TAG == MPI_ANY_TAG);
    EXPECT(is_complete(&ompi_request_empty) && ompi_request_empty.req_state == OMPI_REQUEST_ACTIVE);
    EXPECT(((const opal_object_t *)request)->obj_class == &ompi_request_t_class);

    const opal_process_name_t own = ompi_proc_local_proc->proc_name;
    EXPECT(own.jobid == ompi_process_info.my_name.jobid && own.vpid == ompi_process_info.my_name.vpid);
    EXPECT(is_on_this_host(ompi_proc_local_proc));
    return check_datatypes();
}
