/* The host as Estafet's launcher. It makes the fence itself, between the start of a PML and its first process. */
#include "pml.h"

#define UNPUBLISHED "that rank has published none, so it has not chosen `--mca pml estafet` as this one has"
#define MISTYPED "its store has returned a value of another type"

/* Sessions let a job start its PML again, and the store still has the last address then. Ranks start in step, so
 * within a job the key says which start is meant. Other jobs know only the plain key. */
static unsigned starts;

typedef struct {
    char text[64];
} key_name_t;

static key_name_t name_key(const char *key, uint32_t job)
{
    key_name_t name;
    const bool is_plain = starts == 1 || job != ompi_process_info.my_name.jobid;
    snprintf(name.text, sizeof name.text, is_plain ? "%s" : "%s-%u", key, starts);
    return name;
}

job_name_t name_job(uint32_t job)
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

#if OMPI_MAJOR_VERSION >= 5

static const char *store(char *key, const void *value, size_t len)
{
    pmix_value_t bytes = {0};
    bytes.type = PMIX_BYTE_OBJECT;
    bytes.bytes = (char *)value;
    bytes.size = len;
    const int error = PMIx_Put(PMIX_GLOBAL, key, &bytes);
    return error == PMIX_SUCCESS ? NULL : PMIx_Error_string(error);
}

static const char *fetch(opal_process_name_t owner, const char *key, void *into, size_t *len, int seconds)
{
    pmix_proc_t process = {0};
    opal_pmix_convert_jobid(process.nspace, owner.jobid);
    process.rank = owner.vpid;
    pmix_info_t limit = {0};
    strcpy(limit.key, "pmix.timeout");
    limit.value.type = PMIX_INT;
    limit.value.integer = seconds;
    pmix_value_t *value = NULL;
    const int error = PMIx_Get(&process, key, &limit, 1, &value);
    if (error != PMIX_SUCCESS || value == NULL)
        return error == PMIX_ERR_NOT_FOUND || error == PMIX_ERR_TIMEOUT ? UNPUBLISHED : PMIx_Error_string(error);
    const char *failure = value->type == PMIX_BYTE_OBJECT ? copy_value(value->bytes, value->size, into, len) : MISTYPED;
    PMIx_Value_destruct(value);
    free(value);
    return failure;
}

#else

static const char *store(char *key, const void *value, size_t len)
{
    opal_value_t *bytes = new_object(&opal_value_t_class, 0);
    if (bytes == NULL) return "there is no memory";
    bytes->key = key;
    bytes->type = OPAL_BYTE_OBJECT;
    bytes->bytes = (uint8_t *)value;
    bytes->size = (int32_t)len;
    const int error = opal_pmix.put(OPAL_PMIX_GLOBAL, bytes);
    /* Its destructor would free both. */
    bytes->key = NULL;
    bytes->bytes = NULL;
    delete_object(bytes);
    return error == OMPI_SUCCESS ? NULL : opal_strerror(error);
}

static const char *fetch(opal_process_name_t owner, const char *key, void *into, size_t *len, int seconds)
{
    /* Without sessions every rank has published by now, and a limit would only make PMIx wait for a missing key. */
    (void)seconds;
    opal_value_t *value = NULL;
    if (opal_pmix.get(&owner, key, NULL, &value) != OMPI_SUCCESS || value == NULL) return UNPUBLISHED;
    const char *failure =
        value->type == OPAL_BYTE_OBJECT ? copy_value(value->bytes, (size_t)value->size, into, len) : MISTYPED;
    release(value);
    return failure;
}

#endif

static const char *put(void *unused, const char *key, const void *value, size_t len)
{
    (void)unused;
    const char *failure = store((char *)key, value, len);
    return failure || starts == 1 ? failure : store(name_key(key, ompi_process_info.my_name.jobid).text, value, len);
}

static const char *get(void *unused, const char *job, uint32_t rank, const char *key, void *into, size_t *len,
                       uint64_t timeout_ms)
{
    (void)unused;
    const opal_process_name_t owner = process_name((uint32_t)strtoul(job, NULL, 10), rank);
    return fetch(owner, name_key(key, owner.jobid).text, into, len, (int)(timeout_ms / 1000 + 1));
}

estafet_launcher host_as_launcher(job_name_t *own)
{
    starts++;
    *own = name_job(ompi_process_info.my_name.jobid);
    return (estafet_launcher){.name = "Open MPI's launcher",
                              .job = own->text,
                              .rank = ompi_process_info.my_name.vpid,
                              .size = ompi_process_info.num_procs,
                              .put = put,
                              .get = get};
}
