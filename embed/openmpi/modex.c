/* The host as Estafet's launcher. It makes the fence itself, between the start of a PML and its first process. */
#include "pml_estafet.h"

#if OMPI_MAJOR_VERSION >= 5
#include "opal/mca/pmix/pmix-internal.h"
#else
#include "opal/mca/pmix/pmix.h"
#endif

#define UNPUBLISHED "that rank has published none, so it has not chosen `--mca pml estafet` as this one has"
#define MISTYPED "its store has returned a value of another type"

/* Sessions let a job start its PML again, and the store still has the last address then. Ranks start in step, so
 * within a job the key says which start is meant. Other jobs know only the plain key. */
static unsigned starts;

typedef struct {
    char text[64];
} key_name_t;

static key_name_t name_key(const char *key, opal_jobid_t job)
{
    key_name_t name;
    const bool is_plain = starts == 1 || job != OMPI_PROC_MY_NAME->jobid;
    snprintf(name.text, sizeof name.text, is_plain ? "%s" : "%s-%u", key, starts);
    return name;
}

job_name_t name_job(opal_jobid_t job)
{
    job_name_t name;
    snprintf(name.text, sizeof name.text, "%u", job);
    return name;
}

static const char *copy_value(const void *bytes, size_t size, void *into, size_t *len)
{
    if (size > 0 && size <= *len) memcpy(into, bytes, size);
    *len = size;
    return NULL;
}

/* The host's own macros for reading would take a value of any type for bytes. */
#if OMPI_MAJOR_VERSION >= 5

static const char *store(char *key, const void *value, size_t len)
{
    int error;
    OPAL_MODEX_SEND_STRING(error, PMIX_GLOBAL, key, value, len);
    return error == PMIX_SUCCESS ? NULL : PMIx_Error_string(error);
}

static const char *fetch(opal_process_name_t owner, const char *key, void *into, size_t *len, int seconds)
{
    pmix_proc_t process;
    pmix_value_t *value = NULL;
    pmix_info_t limit = {.key = PMIX_TIMEOUT, .value = {.type = PMIX_INT, .data.integer = seconds}};
    OPAL_PMIX_CONVERT_NAME(&process, &owner);
    const int error = PMIx_Get(&process, key, &limit, 1, &value);
    if (error != PMIX_SUCCESS || value == NULL)
        return error == PMIX_ERR_NOT_FOUND || error == PMIX_ERR_TIMEOUT ? UNPUBLISHED : PMIx_Error_string(error);
    const char *failure =
        value->type == PMIX_BYTE_OBJECT ? copy_value(value->data.bo.bytes, value->data.bo.size, into, len) : MISTYPED;
    PMIX_VALUE_RELEASE(value);
    return failure;
}

#else

static const char *store(char *key, const void *value, size_t len)
{
    int error;
    OPAL_MODEX_SEND_STRING(error, OPAL_PMIX_GLOBAL, key, value, len);
    return error == OPAL_SUCCESS ? NULL : opal_strerror(error);
}

static const char *fetch(opal_process_name_t owner, const char *key, void *into, size_t *len, int seconds)
{
    /* Without sessions every rank has published by now, and a limit would only make PMIx wait for a missing key. */
    (void)seconds;
    opal_value_t *value = NULL;
    if (opal_pmix.get(&owner, key, NULL, &value) != OPAL_SUCCESS || value == NULL) return UNPUBLISHED;
    const char *failure = value->type == OPAL_BYTE_OBJECT
                              ? copy_value(value->data.bo.bytes, (size_t)value->data.bo.size, into, len)
                              : MISTYPED;
    OBJ_RELEASE(value);
    return failure;
}

#endif

static const char *put(void *unused, const char *key, const void *value, size_t len)
{
    (void)unused;
    const char *failure = store((char *)key, value, len);
    return failure || starts == 1 ? failure : store(name_key(key, OMPI_PROC_MY_NAME->jobid).text, value, len);
}

static const char *get(void *unused, const char *job, uint32_t rank, const char *key, void *into, size_t *len,
                       uint64_t timeout_ms)
{
    (void)unused;
    const opal_process_name_t owner = {(opal_jobid_t)strtoul(job, NULL, 10), rank};
    return fetch(owner, name_key(key, owner.jobid).text, into, len, (int)(timeout_ms / 1000 + 1));
}

estafet_launcher host_as_launcher(job_name_t *own)
{
    starts++;
    *own = name_job(OMPI_PROC_MY_NAME->jobid);
    return (estafet_launcher){.name = "Open MPI's launcher",
                              .job = own->text,
                              .rank = OMPI_PROC_MY_NAME->vpid,
                              .size = ompi_process_info.num_procs,
                              .put = put,
                              .get = get};
}
