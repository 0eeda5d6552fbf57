/* One new slot for each request of a decode batch. All arrays are contiguous. */

#include <stdint.h>

void decode(const int64_t *free_pages, int64_t ring_size, int64_t start, int64_t page_size,
            const int64_t *seq_lens, const int64_t *last_slots, int64_t num_requests, int64_t *slots) {
    int64_t next = start;
    for (int64_t i = 0; i < num_requests; i++) {
        if ((seq_lens[i] - 1) % page_size == 0)
            slots[i] = free_pages[next++ % ring_size] * page_size; /* The new token opens a page. */
        else
            slots[i] = last_slots[i] + 1;
    }
}
