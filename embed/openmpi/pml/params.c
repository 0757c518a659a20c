/* Our parameters among the host's, and those of the host's that we follow. The engine checks the values. */
#include "pml.h"

typedef union {
    int intval;
    bool boolval;
    char *stringval;
} storage_t;

/* Settings of the host's that say what the network allows, or how the user wants ranks to behave. Its tuning does not
 * fit us. The engine itself reads the environment, where more is followed than in the host's files. */
static struct {
    const char *project, *framework, *component, *variable, *ours;
    unsigned type;
    storage_t storage;
    char digits[16];
} inherited[] = {
#define TCP(name, kind)                                                                                                \
    {                                                                                                                  \
        "opal", "btl", "tcp", name, "btl_tcp_" name, .type = MCA_BASE_VAR_TYPE_##kind                                  \
    }
    {"ompi", "mpi", NULL, "yield_when_idle", "mpi_yield_when_idle", .type = MCA_BASE_VAR_TYPE_BOOL},
    {"ompi", "mpi", NULL, "preconnect_mpi", "mpi_preconnect_all", .type = MCA_BASE_VAR_TYPE_BOOL},
    {"ompi", "mpi", NULL, "leave_pinned", "mpi_leave_pinned", .type = MCA_BASE_VAR_TYPE_INT},
    TCP("if_include", STRING),
    TCP("if_exclude", STRING),
    TCP("disable_family", INT),
    TCP("port_min_v4", INT),
    TCP("port_range_v4", INT),
    TCP("port_min_v6", INT),
    TCP("port_range_v6", INT),
};
#define INHERITED (sizeof inherited / sizeof *inherited)

/* Each of ours is also the host's pml_estafet_<name>. */
static struct {
    const char *name;
    char *value;
    int index;
} params[MOST_SETTINGS - INHERITED];
static size_t param_count;

void register_params(void)
{
    const estafet_param *param;
    for (param_count = 0; param_count < MOST_SETTINGS - INHERITED && (param = estafet_describe_param(param_count));
         param_count++) {
        params[param_count].name = param->name;
        params[param_count].value = (char *)param->default_value;
        params[param_count].index =
            mca_base_component_var_register(component, param->name, param->help, MCA_BASE_VAR_TYPE_STRING, NULL, 0, 0,
                                            OPAL_INFO_LVL_3, MCA_BASE_VAR_SCOPE_READONLY, &params[param_count].value);
    }
}

/* The value that somebody has given one of the host's settings, if any. */
static const char *inherit(__typeof__(*inherited) *it)
{
    int index = mca_base_var_find(it->project, it->framework, it->component, it->variable);
    /* The host has not loaded the component that declares it. */
    if (index < 0)
        index = mca_base_var_register(it->project, it->framework, it->component, it->variable, NULL, it->type, NULL, 0,
                                      0, OPAL_INFO_LVL_9, MCA_BASE_VAR_SCOPE_READONLY, &it->storage);
    const storage_t *value;
    unsigned source;
    if (mca_base_var_get_value(index, &value, &source, NULL) != OMPI_SUCCESS || source == MCA_BASE_VAR_SOURCE_DEFAULT)
        return NULL;
    if (it->type == MCA_BASE_VAR_TYPE_STRING) return value->stringval;
    snprintf(it->digits, sizeof it->digits, "%d", it->type == MCA_BASE_VAR_TYPE_BOOL ? value->boolval : value->intval);
    return it->digits;
}

/* The host's command line is not among them: it reaches the engine through the environment. */
size_t collect_settings(estafet_setting settings[MOST_SETTINGS])
{
    size_t count = 0;
    unsigned source;
    const char *file;
    for (size_t i = 0; i < param_count; i++) {
        if (mca_base_var_get_value(params[i].index, NULL, &source, &file) != OMPI_SUCCESS) continue;
        if (source != MCA_BASE_VAR_SOURCE_FILE && source != MCA_BASE_VAR_SOURCE_OVERRIDE) continue;
        settings[count++] = (estafet_setting){
            params[i].name, params[i].value ? params[i].value : "", file ? file : "Open MPI's parameter files",
            source == MCA_BASE_VAR_SOURCE_FILE ? ESTAFET_LEVEL_HOST_FILE : ESTAFET_LEVEL_OVERRIDE};
    }
    for (size_t i = 0; i < INHERITED; i++) {
        const char *value = inherit(inherited + i);
        if (value) settings[count++] = (estafet_setting){inherited[i].ours, value, "Open MPI", ESTAFET_LEVEL_INHERITED};
    }
    return count;
}
