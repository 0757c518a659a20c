/* The host as Estafet's launcher. It makes the fence itself, between the start of a PML and its first process. */
#include "pml_estafet.h"

#include "opal/mca/pmix/pmix.h"

job_name_t name_job(opal_jobid_t job)
{
    job_name_t name;
    snprintf(name.text, sizeof name.text, "%u", job);
    return name;
}

static const char *put(void *unused, const char *key, const void *value, size_t len)
{
    (void)unused;
    int error;
    OPAL_MODEX_SEND_STRING(error, OPAL_PMIX_GLOBAL, (char *)key, value, len);
    return error == OPAL_SUCCESS ? NULL : opal_strerror(error);
}

/* The host's own macro would take a value of any type for bytes. */
static const char *get(void *unused, const char *job, uint32_t rank, const char *key, void *into, size_t *len,
                       uint64_t timeout_ms)
{
    (void)unused, (void)timeout_ms;
    opal_value_t *value = NULL;
    const opal_process_name_t owner = {(opal_jobid_t)strtoul(job, NULL, 10), rank};
    if (opal_pmix.get(&owner, key, NULL, &value) != OPAL_SUCCESS || value == NULL)
        return "that rank has published none, so it has not chosen `--mca pml estafet` as this one has";
    const bool is_bytes = value->type == OPAL_BYTE_OBJECT;
    const size_t room = *len;
    *len = is_bytes ? (size_t)value->data.bo.size : 0;
    if (*len > 0 && *len <= room) memcpy(into, value->data.bo.bytes, *len);
    OBJ_RELEASE(value);
    return is_bytes ? NULL : "its store has returned a value of another type";
}

estafet_launcher host_as_launcher(job_name_t *own)
{
    *own = name_job(OMPI_PROC_MY_NAME->jobid);
    return (estafet_launcher){.name = "Open MPI's launcher",
                              .job = own->text,
                              .rank = OMPI_PROC_MY_NAME->vpid,
                              .size = ompi_process_info.num_procs,
                              .put = put,
                              .get = get};
}
