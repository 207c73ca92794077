/* Failures and terms, and the collectives that make them known to every rank. */
#include "group.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char *const operation_names[] = {
    [CREATE] = "ht_mpi_create",
    [REPLICATED_ATTENTION] = "ht_mpi_attention",
    [RING_ATTENTION] = "ht_mpi_ring_attention",
    [REDUCE] = "ht_mpi_reduce",
};

static _Thread_local char last_error[512];

const char *ht_mpi_last_error(void)
{
    return last_error;
}

ht_status ht_mpi_refuse_alone(operation called, const char *cause)
{
    snprintf(last_error, sizeof last_error, "%s: %s", operation_names[called], cause);
    return HT_BAD_VALUE;
}

bool ht_mpi_begin(ht_mpi_group *group, operation called)
{
    if (!group) {
        ht_mpi_refuse_alone(called, "group is NULL");
        return false;
    }
    group->operation = called;
    group->failure.status = HT_OK;
    group->own = (statement){0};
    group->term_count = 0;
    ht_mpi_state(group, "the call", CALL, called);
    return true;
}

void ht_mpi_note(ht_mpi_group *group, ht_status status, const char *format, ...)
{
    if (group->failure.status != HT_OK)
        return;
    failure *noted = &group->failure;
    noted->status = status;
    size_t used = (size_t)snprintf(noted->cause, sizeof noted->cause,
                                   "%s: rank %d: ", operation_names[group->operation], group->rank);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(noted->cause + used, sizeof noted->cause - used, format, arguments);
    va_end(arguments);
}

bool ht_mpi_passed(ht_mpi_group *group, ht_status status)
{
    if (status != HT_OK)
        ht_mpi_note(group, status, "%s", ht_last_error());
    return status == HT_OK;
}

void ht_mpi_state(ht_mpi_group *group, const char *name, term_kind kind, int64_t value)
{
    group->terms[group->term_count] = (term){name, kind, .axis = -1};
    group->own.values[group->term_count++] = value;
}

void ht_mpi_state_real(ht_mpi_group *group, const char *name, float value)
{
    float canonical = isnan(value) ? NAN : value;
    int32_t bits = 0;
    memcpy(&bits, &canonical, sizeof bits);
    ht_mpi_state(group, name, REAL, bits);
}

void ht_mpi_state_shape(ht_mpi_group *group, const char *name, const ht_tensor *tensor,
                        int sharded_axis)
{
    ht_mpi_state(group, name, NUMBER, tensor->rank);
    group->terms[group->term_count - 1].axis = HT_MAX_RANK;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (axis != sharded_axis) {
            ht_mpi_state(group, name, NUMBER, tensor->shape[axis]);
            group->terms[group->term_count - 1].axis = axis;
        }
}

void ht_mpi_state_rounding(ht_mpi_group *group, ht_rounding rounding)
{
    ht_stream stream = rounding.stochastic ? *rounding.stochastic : (ht_stream){0};
    ht_mpi_state(group, "saturate", NUMBER, rounding.saturate);
    ht_mpi_state(group, "whether rounding is stochastic", NUMBER, rounding.stochastic != NULL);
    ht_mpi_state(group, "the stream's seed", NUMBER, (int64_t)stream.seed);
    ht_mpi_state(group, "the stream's offset", NUMBER, (int64_t)stream.offset);
}

typedef struct phrase {
    char text[64];
} phrase;

static phrase show_name(term shown)
{
    phrase name;
    if (shown.axis == HT_MAX_RANK)
        snprintf(name.text, sizeof name.text, "the number of axes of %s", shown.name);
    else if (shown.axis >= 0)
        snprintf(name.text, sizeof name.text, "axis %d of %s", shown.axis, shown.name);
    else
        snprintf(name.text, sizeof name.text, "%s", shown.name);
    return name;
}

static phrase show_value(term_kind kind, int64_t value)
{
    phrase shown;
    int32_t bits = (int32_t)value;
    float real = 0;
    memcpy(&real, &bits, sizeof real);
    if (kind == REAL)
        snprintf(shown.text, sizeof shown.text, "%.9g", real);
    else if (kind == TYPE || kind == CALL)
        snprintf(shown.text, sizeof shown.text, "%s",
                 kind == TYPE ? ht_dtype_name((ht_dtype)value) : operation_names[value]);
    else if (kind == DIGEST)
        snprintf(shown.text, sizeof shown.text, "checksum %" PRIx64, (uint64_t)value);
    else
        snprintf(shown.text, sizeof shown.text, "%" PRId64, value);
    return shown;
}

/* Every rank sees the same statements, and so writes the same message. */
static ht_status compare_terms(const ht_mpi_group *group)
{
    const statement *all = group->statements;
    for (int i = 0; i < group->term_count; i++)
        for (int rank = 1; rank < group->ranks; rank++) {
            if (all[rank].values[i] == all[0].values[i])
                continue;
            term differing = group->terms[i];
            snprintf(last_error, sizeof last_error,
                     "%s: ranks disagree on %s: %s on rank 0, but %s on rank %d",
                     operation_names[all[0].values[0]], show_name(differing).text,
                     show_value(differing.kind, all[0].values[i]).text,
                     show_value(differing.kind, all[rank].values[i]).text, rank);
            return HT_BAD_VALUE;
        }
    return HT_OK;
}

static ht_status spread_failure(ht_mpi_group *group, int rank)
{
    MPI_Bcast(&group->failure, sizeof group->failure, MPI_BYTE, rank, group->communicator);
    snprintf(last_error, sizeof last_error, "%s", group->failure.cause);
    return group->failure.status;
}

ht_status ht_mpi_agree_on_terms(ht_mpi_group *group)
{
    group->own.failed = group->failure.status != HT_OK;
    MPI_Allgather(&group->own, sizeof(statement), MPI_BYTE, group->statements, sizeof(statement),
                  MPI_BYTE, group->communicator);
    for (int rank = 0; rank < group->ranks; rank++)
        if (group->statements[rank].failed)
            return spread_failure(group, rank);
    return compare_terms(group);
}

ht_status ht_mpi_agree(ht_mpi_group *group)
{
    int first_failed = group->failure.status == HT_OK ? group->ranks : group->rank;
    MPI_Allreduce(MPI_IN_PLACE, &first_failed, 1, MPI_INT, MPI_MIN, group->communicator);
    return first_failed == group->ranks ? HT_OK : spread_failure(group, first_failed);
}
