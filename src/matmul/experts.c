#include "matmul/experts.h"

#include "core/check.h"
#include "core/view.h"
#include "formats/operand.h"

static int64_t expert_at(const ht_tensor *experts, int64_t element)
{
    int64_t index[HT_MAX_RANK];
    ht_unravel(index, element, experts->rank, experts->shape);
    return ht_integer_at(experts, index);
}

ht_status ht_check_experts(const char *operation, const ht_tensor *experts, int64_t count)
{
    for (int64_t i = 0, all = ht_element_count(experts); i < all; i++) {
        int64_t expert = expert_at(experts, i), index[HT_MAX_RANK];
        if (expert >= 0 && expert < count)
            continue;
        ht_unravel(index, i, experts->rank, experts->shape);
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "experts has %" PRId64 " at %s, but w has %" PRId64
                       " experts, numbered from 0",
                       expert, ht_shape_text(experts->rank, index).text, count);
    }
    return HT_OK;
}

/* A counting sort. Each start is first its expert's end, and moves back as the rows are placed. */
void ht_sort_by_expert(int64_t *order, int64_t *starts, const ht_tensor *experts, int64_t count)
{
    int64_t all = ht_element_count(experts);
    memset(starts, 0, (size_t)(count + 1) * sizeof *starts);
    for (int64_t i = 0; i < all; i++)
        starts[expert_at(experts, i)]++;
    for (int64_t expert = 1; expert <= count; expert++)
        starts[expert] += starts[expert - 1];
    for (int64_t i = all - 1; i >= 0; i--)
        order[--starts[expert_at(experts, i)]] = i;
}
