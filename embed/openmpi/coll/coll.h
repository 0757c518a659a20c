/* Estafet's collectives as a component of Open MPI. The host's own components keep those that are not set here.
 *
 *   component.c  selection
 *   blocks.c     the collectives that move a block for each rank
 *   reduce.c     barrier, broadcast and the reductions, and their non-blocking forms
 *
 * The host's bindings return early for some counts of zero. Another rank may describe the same nothing by an empty
 * type, so a collective of no bytes returns at once here too.
 */
#ifndef ESTAFET_COLL_H
#define ESTAFET_COLL_H

#include "../common/common.h"

/* The last parameter of each function. */
#define MODULE __attribute__((unused)) mca_coll_base_module_t *module

#pragma GCC visibility push(hidden)

void provide_blocks(mca_coll_base_module_t *module);
void provide_reductions(mca_coll_base_module_t *module);

/* A program whose collectives never have to wait must still drive the host. */
ALWAYS_INLINE estafet_team *enter(ompi_communicator_t *comm)
{
    drive_host_if_due();
    return team_of(comm);
}

ALWAYS_INLINE int result_of(estafet_code code)
{
    return LIKELY(code == ESTAFET_OK) ? OMPI_SUCCESS : error_code_of_call(code);
}

ALWAYS_INLINE size_t size_of(const ompi_communicator_t *comm)
{
    return (size_t)comm->c_local_group->grp_proc_count;
}

#pragma GCC visibility pop

#endif
