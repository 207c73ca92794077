/* A user's program, valid as C and as C++. */
#include <halftile/halftile.h>

#include <stdio.h>
#include <string.h>

int main(void)
{
    const float keys[] = {0, 0}, values[] = {2, 6};
    float result[2];
    ht_tensor k = ht_view2(keys, HT_F32, 2, 1), v = ht_view2(values, HT_F32, 2, 1);
    ht_tensor out = ht_view2(result, HT_F32, 2, 1);
    ht_attention_options options = ht_attention_defaults();
    options.causal = true;
    if (ht_attention(NULL, &out, &k, &k, &v, &options) != HT_OK) {
        fprintf(stderr, "%s\n", ht_last_error());
        return 1;
    }
    return result[0] == 2 && result[1] == 4 && strcmp(ht_version(), HT_VERSION) == 0 ? 0 : 1;
}
