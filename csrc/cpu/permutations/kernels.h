// The CPU kernels of the permutation ops. Each takes a plan that csrc/plan has checked.
#pragma once

#include "cpu/write_queue.h"
#include "plan/permute.h"
#include "plan/randperm.h"

namespace batchops::cpu {

void randperm(const RandpermPlan& plan);

// Permutes by rows of the stream, drawn as they are needed. Its keys must outlast `writes`.
void queue_shuffle(WriteQueue& writes, const PermutePlan& plan, const Stream& stream);

// Permutes by stored indices, or by their inverse. With `check`, either this or the write throws as
// check_permutations does, perhaps midway. Without, bad indices leave unspecified values.
void queue_permute(WriteQueue& writes, const PermutePlan& plan, const IndexRows& perm, bool inverse,
                   bool check);

// Writes contiguous rows of the same type, or throws as check_permutations does.
void invert(const IndexRows& perm, void* out);

// Throws unless each row holds distinct indices below `n`. See fingerprint.h for whole rows.
void check_permutations(const IndexRows& perm, int64_t n);

// Throws unless each length is between 0 and `n`.
void check_lengths(const int64_t* lengths, int64_t rows, int64_t n);

}  // namespace batchops::cpu
