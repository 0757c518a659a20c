/* Bad arguments give a code and a message, and leave the endpoint fit for use. */
#include "check.h"

#define BAD(call, part) FAILS(call, ESTAFET_BAD_ARGUMENT, part)

static estafet_endpoint *endpoint;

static estafet_code open_with(estafet_setting setting)
{
    return estafet_open(&(estafet_options){ESTAFET_API_VERSION, .settings = &setting, .setting_count = 1}, &endpoint);
}

static void opening(void)
{
    BAD(estafet_open(NULL, &endpoint), "`options` is null");
    BAD(estafet_open(&(estafet_options){.version = ESTAFET_API_VERSION}, NULL), "`endpoint` is null");
    BAD(estafet_open(&(estafet_options){0}, &endpoint), "must be ESTAFET_API_VERSION");
    BAD(estafet_open(&(estafet_options){.version = ESTAFET_API_VERSION + 1}, &endpoint), "a later Estafet");
    BAD(estafet_open(&(estafet_options){ESTAFET_API_VERSION, .setting_count = 1}, &endpoint), "options.settings");
    BAD(estafet_open(&(estafet_options){ESTAFET_API_VERSION, .launcher = &(estafet_launcher){0}}, &endpoint), ".put");
    BAD(open_with((estafet_setting){.name = "btl"}), "setting.value");
    BAD(open_with((estafet_setting){.name = "btl", .value = "sm", .level = 9}), "level 9");
    FAILS(open_with((estafet_setting){.name = "btl", .value = "pigeon"}), ESTAFET_BAD_PARAMETER, "\"pigeon\"");
    CHECK(endpoint == NULL && estafet_describe_param(0)->name != NULL && estafet_describe_param(9999) == NULL);

    OK(open_with((estafet_setting){.name = "btl", .value = "sm"}));
    BAD(estafet_find_peer(endpoint, NULL, 0, NULL), "before estafet_join");
    OK(estafet_join(endpoint));
    BAD(estafet_join(endpoint), "already");
    BAD(estafet_find_peer(endpoint, NULL, 1, NULL), "no rank 1");
    FAILS(estafet_find_peer(endpoint, "elsewhere", 0, NULL), ESTAFET_LAUNCHER_FAILED, "rank 0 of job elsewhere");
    BAD(estafet_report_death(endpoint, NULL, 0), "options.launcher");
}

/* They do nothing wherever the ordinary calls would fail. */
static void fast_paths(estafet_team *team, const estafet_reduction *sum)
{
    estafet_window *window;
    const estafet_window_options options = {.flavor = ESTAFET_WINDOW_ALLOCATED, .unit = 4, .memory.len = 8};
    OK(estafet_create_window(team, &options, &window));
    int numbers[2] = {3, 4}, old = 0;
    CHECK(!estafet_put_now(window, 0, 0, numbers, 8) && !estafet_put_now(NULL, 0, 0, numbers, 8));
    OK(estafet_lock(window, 0, 0));
    CHECK(!estafet_put_now(window, 1, 0, numbers, 8) && !estafet_put_now(window, 0, 0, NULL, 8));
    CHECK(!estafet_put_now(window, 0, 1, numbers, 8) && !estafet_put_now(window, 0, -1, numbers, 4));
    CHECK(!estafet_get_now(window, 0, PTRDIFF_MAX, numbers, 4) && !estafet_get_now(window, 0, 1, numbers, SIZE_MAX));
    CHECK(!estafet_accumulate_now(window, 0, 2, sum, numbers, &old));
    CHECK(!estafet_accumulate_now(window, 0, 0, NULL, numbers, &old));
    CHECK(estafet_put_now(window, 0, 0, numbers, 8) && estafet_accumulate_now(window, 0, 1, sum, numbers, &old));
    CHECK(estafet_accumulate_now(window, 0, 0, sum, numbers, NULL) && estafet_get_now(window, 0, 0, numbers, 8));
    CHECK(old == 4 && numbers[0] == 6 && numbers[1] == 7);
    OK(estafet_flush_window(window, 0, 0));
    BAD(estafet_flush_window(window, 1, 0), "no rank 1");
    OK(estafet_unlock(window, 0));
    FAILS(estafet_flush_window(window, 0, 0), ESTAFET_WRONG_EPOCH, "no target is locked");
    CHECK(!estafet_get_now(window, 0, 0, numbers, 8));
    OK(estafet_free_window(window));
}

static void teams_and_windows(void)
{
    estafet_team *team;
    estafet_window *window;
    int32_t numbers[2] = {3, 4}, old[2];
    const estafet_block both = {numbers, sizeof numbers};
    const estafet_reduction sum = {ESTAFET_OP_SUM, ESTAFET_NUMBER_SIGNED, .element_len = 4};
    BAD(estafet_create_team(endpoint, &(estafet_team_options){.size = 2}, &team), "not those of the job");
    OK(estafet_create_team(endpoint, &(estafet_team_options){.size = 1}, &team));
    BAD(estafet_barrier(NULL), "`team` is null");
    BAD(estafet_bcast(team, both, 1), "no rank 1");
    BAD(estafet_bcast(team, (estafet_block){NULL, 1}, 0), "`data` is null");
    BAD(estafet_alltoallv(team, &both, NULL), "`blocks` is null");
    BAD(estafet_allreduce(team, &(estafet_reduction){.op = ESTAFET_OP_REPLACE}, both, both), "`reduction.op`");
    BAD(estafet_allreduce(team, &(estafet_reduction){.element_len = 4}, both, both), "`reduction.apply` is null");
    FAILS(estafet_allreduce(team, &sum, both, (estafet_block){old, 4}), ESTAFET_MISUSE, "as long as its input");
    OK(estafet_allreduce(team, &sum, both, (estafet_block){old, sizeof old}));

    BAD(estafet_create_window(team, &(estafet_window_options){.flavor = 9, .unit = 1}, &window), "`options.flavor`");
    OK(estafet_create_window(team, &(estafet_window_options){.unit = 4, .memory = both}, &window));
    fast_paths(team, &sum);
    estafet_free_team(team);
    const estafet_buffer first = {old, 4, NULL}, second = {old + 1, 4, NULL};
    const estafet_target last = {.displacement = 1, .count = 4};
    FAILS(estafet_put(window, &last, &first), ESTAFET_WRONG_EPOCH, "no access epoch");
    OK(estafet_lock(window, ESTAFET_ALL_TARGETS, 0));
    FAILS(estafet_put(window, &(estafet_target){.displacement = 2, .count = 4}, &first), ESTAFET_OUT_OF_RANGE,
          "8 bytes");
    BAD(estafet_get(window, &(estafet_target){.rank = 1}, &first), "no rank 1");
    OK(estafet_accumulate(window, &last, &sum, &first, &second));
    FAILS(estafet_free_window(window), ESTAFET_WRONG_EPOCH, "an epoch open");
    OK(estafet_unlock(window, ESTAFET_ALL_TARGETS));
    OK(estafet_free_window(window));
    CHECK(numbers[1] == 7 && old[1] == 4);
}

/* Every other letter goes into the first and the last of three places, of two records. */
static void strided(uint32_t self)
{
    char letters[] = "a-b-c-d", records[] = "...|...|", packed[2];
    estafet_layout *letter, *ends, *record;
    BAD(estafet_create_layout(&(estafet_run){.count = SIZE_MAX, .len = 2}, 1, 0, &letter), "further than any memory");
    OK(estafet_create_layout(&(estafet_run){.count = 1, .len = 1}, 1, 2, &letter));
    OK(estafet_create_layout(&(estafet_run){.count = 2, .stride = 2, .len = 1}, 1, 0, &ends));
    OK(estafet_create_layout(&(estafet_run){.count = 1, .nested = ends}, 1, 4, &record));
    estafet_free_layout(ends);

    const estafet_strided source = {letters, 4, letter}, target = {records, 2, record}, shapeless = {letters, 1, NULL};
    const estafet_buffer buffers[] = {estafet_strided_buffer(&source), estafet_strided_buffer(&target),
                                      estafet_strided_buffer(&shapeless)};
    BAD(estafet_send(endpoint, self, from(0, 3), buffers + 2, 0, NULL), "`strided.layout` is null");
    OK(estafet_send(endpoint, self, from(0, 3), buffers, 0, NULL));
    OK(estafet_recv(endpoint, self, from(0, 3), buffers + 1, NULL));
    OK(estafet_pack(&target, 1, packed, 2));
    CHECK(strcmp(records, "a.b|c.d|") == 0 && memcmp(packed, "bc", 2) == 0);
    BAD(estafet_pack(&target, 3, packed, 2), "past the end");
    estafet_free_layout(letter);
    estafet_free_layout(record);
}

int main(void)
{
    char bytes[8] = "message";
    uint32_t self;
    uint64_t claim;
    estafet_status status;
    estafet_callback callback = {.run = keep_status, .user_data = &status};
    const estafet_buffer buffer = {.data = bytes, .len = 8}, nowhere = {.len = 8},
                         short_one = {.data = bytes, .len = 2};
    opening();
    OK(estafet_find_peer(endpoint, NULL, 0, &self));

    BAD(estafet_send(NULL, self, from(0, 1), &buffer, 0, NULL), "`endpoint` is null");
    BAD(estafet_send(endpoint, 77, from(0, 1), &buffer, 0, NULL), "77 is no peer");
    BAD(estafet_send(endpoint, ESTAFET_ANY_SOURCE, from(0, 1), &buffer, 0, NULL), "no peer");
    BAD(estafet_send(endpoint, self, from(0, 1), &nowhere, 0, NULL), "`buffer.data` is null");
    BAD(estafet_send(endpoint, self, from(0, 1), &buffer, 6, NULL), "`flags`");
    BAD(estafet_isend(endpoint, 77, from(0, 1), &buffer, 0, &callback), "no peer");
    BAD(estafet_isend(endpoint, self, from(0, 1), &buffer, 0, NULL), "`callback` is null");
    BAD(estafet_recv(endpoint, 77, from(0, ESTAFET_ANY_TAG), &buffer, NULL), "no peer");
    BAD(estafet_recv(endpoint, self, from(0, 1), NULL, NULL), "`buffer` is null");
    BAD(estafet_irecv(endpoint, 77, from(0, 1), &buffer, &callback), "no peer");
    BAD(estafet_irecv(endpoint, self, from(0, 1), &nowhere, &callback), "`buffer.data`");
    BAD(estafet_irecv(endpoint, self, from(0, 1), &buffer, &(estafet_callback){0}), "`callback.run` is null");
    BAD(estafet_probe(endpoint, 77, from(0, 1), 0, NULL, NULL), "no peer");
    BAD(estafet_wait(endpoint, NULL, NULL, 0, 0), "`done` is null");
    BAD(estafet_descriptor(endpoint, NULL), "`descriptor` is null");
    BAD(estafet_cancel(NULL, 0), "`endpoint` is null");
    CHECK(
        strstr(estafet_explain(endpoint, &(estafet_status){.code = ESTAFET_PEER_LOST, .peer = 77}), "no such status"));
    CHECK(strstr(estafet_explain(endpoint, &(estafet_status){.code = 1000}), "is no code"));
    BAD(estafet_queue_lengths(endpoint, 7, 0, &(uint32_t){0}, 1), "no such `queue`");
    CHECK(estafet_describe_counter(9999) == NULL && estafet_read_counter(endpoint, 9999) == 0);
    CHECK(!estafet_inject(endpoint, 77, from(0, 1), bytes, 8) && !estafet_inject(endpoint, self, from(0, 1), NULL, 8));
    CHECK(estafet_recv_now(endpoint, 77, from(0, 1), bytes, 8) < 0 && !estafet_poll(NULL) && estafet_arm(NULL) == 0);
    OK(estafet_cancel(endpoint, 0x123456789));

    OK(estafet_descriptor(endpoint, &(int){0}));
    estafet_wake(endpoint);
    CHECK(estafet_arm(endpoint) == 0 && estafet_arm(endpoint) != 0);
    FAILS(estafet_wait(endpoint, has_run, &callback, 1, 0), ESTAFET_TIMED_OUT, "deadline");
    CHECK(estafet_probe(endpoint, self, from(0, 1), 0, NULL, NULL) == ESTAFET_NO_MESSAGE);
    CHECK(estafet_probe(endpoint, self, from(0, 1), ESTAFET_PROBE_PEEK, NULL, NULL) == ESTAFET_NO_MESSAGE);
    for (int n = 0; n < 2; n++) OK(estafet_send(endpoint, self, from(0, 1), &buffer, 0, NULL));
    while (estafet_poll(endpoint)) continue;
    OK(estafet_probe(endpoint, self, from(0, 1), ESTAFET_PROBE_PEEK, NULL, NULL));
    CHECK(strcmp(estafet_describe_counter(0)->name, "eager_sends") == 0 && estafet_read_counter(endpoint, 0) == 2);
    FAILS(estafet_recv(endpoint, self, from(0, 1), &short_one, &status), ESTAFET_TRUNCATED, "8 bytes from rank 0");
    OK(estafet_probe(endpoint, ESTAFET_ANY_SOURCE, from(ESTAFET_ANY_SOURCE, 1), ESTAFET_PROBE_WAIT, &claim, NULL));
    for (int again = 0; again < 2; again++, callback.user_data = &status) {
        OK(estafet_imrecv(endpoint, claim, &buffer, &callback));
        OK(estafet_wait(endpoint, has_run, &callback, -1, 0));
        CHECK(status.code == (again ? ESTAFET_CANCELLED : ESTAFET_OK));
    }

    strided(self);
    teams_and_windows();
    OK(estafet_irecv(endpoint, self, from(0, 2), &buffer, &callback));
    OK(estafet_close(endpoint));
    CHECK(has_run(&callback) && status.code == ESTAFET_CANCELLED);
    OK(estafet_close(NULL));
    return 0;
}
