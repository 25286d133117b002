#ifndef TW_COPY_H
#define TW_COPY_H

#include <stddef.h>

/* As memcpy. One core cannot fill a memory bus, so a very large copy is shared among a few
 * threads, which end before it returns. */
void tw_copy(char *to, const char *from, size_t bytes);

#endif
