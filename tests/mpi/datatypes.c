/* Seeded random datatypes from every constructor, against the host's MPI_Pack and MPI_Unpack: datatypes SEED ROUNDS. */
#include <stdint.h>

#include "check.h"

enum { MOST_BLOCKS = 12, MOST_BYTES = 3 << 20 };

static uint64_t state;

static int draw(int bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)((state >> 33) % (uint64_t)bound);
}

/* The distance at which instances of a type do not overlap. */
static MPI_Aint reach_of(MPI_Datatype type, MPI_Aint *low)
{
    MPI_Aint reach;
    MPI_Type_get_true_extent(type, low, &reach);
    return reach;
}

static void release(MPI_Datatype type)
{
    int unused, combiner;
    MPI_Type_get_envelope(type, &unused, &unused, &unused, &combiner);
    if (combiner != MPI_COMBINER_NAMED) MPI_Type_free(&type);
}

static MPI_Datatype draw_type(int depth);

static MPI_Datatype draw_struct(int depth)
{
    MPI_Datatype members[MOST_BLOCKS], type;
    MPI_Aint offsets[MOST_BLOCKS], end = -draw(100), low;
    int lengths[MOST_BLOCKS], count = 1 + draw(4);
    for (int n = 0; n < count; n++) {
        members[n] = draw_type(depth - 1);
        lengths[n] = n == 0 || draw(8);
        const MPI_Aint reach = reach_of(members[n], &low);
        offsets[n] = end - low;
        end += reach + draw(2) * draw(20);
    }
    MPI_Type_create_struct(count, lengths, offsets, members, &type);
    while (count > 0) release(members[--count]);
    return type;
}

/* Blocks in ascending or descending order, by one of the four indexed constructors. */
static MPI_Datatype draw_indexed(MPI_Datatype inner, MPI_Aint extent)
{
    MPI_Datatype type;
    MPI_Aint offsets[MOST_BLOCKS];
    int lengths[MOST_BLOCKS], indices[MOST_BLOCKS], count = 1 + draw(MOST_BLOCKS), kind = draw(4), end = 0;
    const int common = 1 + draw(3), descends = draw(2);
    for (int n = 0; n < count; n++) {
        const int at = descends ? count - 1 - n : n;
        lengths[at] = kind < 2 || n == 0 ? common : draw(4);
        indices[at] = end + draw(3);
        offsets[at] = indices[at] * extent;
        end = indices[at] + lengths[at];
    }
    if (kind == 0) MPI_Type_create_indexed_block(count, common, indices, inner, &type);
    if (kind == 1) MPI_Type_create_hindexed_block(count, common, offsets, inner, &type);
    if (kind == 2) MPI_Type_indexed(count, lengths, indices, inner, &type);
    if (kind == 3) MPI_Type_create_hindexed(count, lengths, offsets, inner, &type);
    return type;
}

/* No type is empty, and none names a byte twice, so that any can be received into. */
static MPI_Datatype draw_type(int depth)
{
    const MPI_Datatype basic[] = {MPI_CHAR,       MPI_SHORT,     MPI_INT,         MPI_DOUBLE,
                                  MPI_DOUBLE_INT, MPI_SHORT_INT, MPI_LONG_DOUBLE, MPI_C_DOUBLE_COMPLEX};
    if (depth == 0) return basic[draw(COUNT(basic))];
    if (draw(5) == 0) return draw_struct(depth);

    MPI_Datatype drawn = draw_type(depth - 1), inner, type;
    MPI_Aint low, extent = reach_of(drawn, &low) + draw(2) * draw(9);
    MPI_Type_create_resized(drawn, low, extent, &inner);
    release(drawn);
    const int most = (int)(MOST_BYTES / 40 / extent),
              count = 1 + draw(1 + (most < 1 << 14 ? most : 1 << 14) / (1 << draw(12)));
    const int block = 1 + draw(draw(4) ? 3 : 1 + 8 * most / count), order = draw(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    const int sizes[] = {4, 3 + draw(3)}, subsizes[] = {1 + draw(3), 1 + draw(3)}, starts[] = {draw(2), 0};
    const int distributions[] = {MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_BLOCK}, grid[] = {2, 1};
    const int arguments[] = {1 + draw(2), MPI_DISTRIBUTE_DFLT_DARG};
    switch (most == 0 ? 0 : draw(7)) {
    case 0:
        MPI_Type_dup(inner, &type);
        break;
    case 1:
        MPI_Type_contiguous(count, inner, &type);
        break;
    case 2:
        MPI_Type_vector(count, block, block + draw(3), inner, &type);
        break;
    case 3:
        MPI_Type_create_hvector(count, block, (draw(2) ? 1 : -1) * (block * extent + 1 + draw(9)), inner, &type);
        break;
    case 4:
        MPI_Type_create_subarray(2, sizes, subsizes, starts, order, inner, &type);
        break;
    case 5:
        MPI_Type_create_darray(2, draw(2), 2, sizes, distributions, arguments, grid, order, inner, &type);
        break;
    default:
        type = draw_indexed(inner, extent);
    }
    release(inner);
    return type;
}

/* Each rank sends the type to the next, which receives it both as packed bytes and as the type. */
static void run_round(int round)
{
    MPI_Datatype drawn = draw_type(draw(5)), type;
    MPI_Aint low, extent = reach_of(drawn, &low) + draw(2) * 8;
    MPI_Type_create_resized(drawn, low, extent, &type);
    release(drawn);
    MPI_Type_commit(&type);
    const int count = 1 + draw(1 + (int)(MOST_BYTES / extent) / (1 << draw(16))), span = (int)(count * extent);
    const int next = (rank + 1) % size, previous = (rank + size - 1) % size;

    int len = 0;
    char *source = filled(round, span), *expected = malloc((size_t)span), *arrived = malloc((size_t)span);
    MPI_Pack(source - low, count, type, expected, span, &len, WORLD);
    MPI_Sendrecv(source - low, count, type, next, 0, arrived, len, MPI_PACKED, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(memcmp(arrived, expected, (size_t)len) == 0);

    char *unpacked = filled(round + 1, span);
    MPI_Unpack(expected, len, &(int){0}, unpacked - low, count, type, WORLD);
    for (int as_type = 0; as_type < 2; as_type++) {
        char *target = filled(round + 1, span);
        MPI_Sendrecv(as_type ? source - low : expected, as_type ? count : len, as_type ? type : MPI_PACKED, next, 0,
                     target - low, count, type, previous, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(memcmp(target, unpacked, (size_t)span) == 0);
        free(target);
    }
    MPI_Type_free(&type);
    free(source);
    free(expected);
    free(arrived);
    free(unpacked);
}

int main(int argc, char **argv)
{
    if (argc != 3) return 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    state = strtoull(argv[1], NULL, 10);
    for (int round = 0; round < atoi(argv[2]); round++) run_round(round);
    return MPI_Finalize();
}
