// A communicator's life after its set-up has begun.
#include "comm.h"

#include <climits>
#include <cstddef>

using namespace multipeer::nccl;

Job::~Job() {
  MP(transport_close)(transport);  // which ends the threads' waits
  for (std::thread& thread : closing_) thread.join();
}

void Job::close_later(mp_communicator communicator) {
  const std::lock_guard lock(mutex_);
  closing_.emplace_back([=] { MP(communicator_close)(MP_BACKGROUND, communicator); });
}

ncclComm::ncclComm(int on, const ncclConfig_t* config, const ncclComm* parent) : gpu(on) {
  if (parent && !config) blocking = parent->blocking, blocks = parent->blocks;
  if (config) {
    require(config->magic == 0xcafebeef,
            "the config has not been set with NCCL_CONFIG_INITIALIZER");
    blocking = config->blocking != 0;
    if (config->size >= offsetof(ncclConfig_t, maxCTAs) + sizeof(int) && config->maxCTAs != INT_MIN)
      blocks = config->maxCTAs;
  }
  check(MP(context_new)(MP_NO_TIMEOUT, &context));
}

ncclComm::~ncclComm() {
  MP(context_free)(context);
  if (setting_up.joinable()) setting_up.join();
  if (job.use_count() > 1 && communicator.id != 0) job->close_later(communicator);
  MP(team_free)(team);
  job.reset();
}

void ncclComm::open(std::shared_ptr<Job> of, std::vector<int> ranks) {
  job = std::move(of), members = std::move(ranks), size = members.size();
  check(MP(team_subset)(MP(transport_world)(job->transport), members.data(), size, &team));
  mp_communicator_options options{};
  options.struct_size = sizeof(options);
  options.blocks = blocks, options.name = name.c_str(), options.fail_alone = 1;
  options.overlapping_messages = 1;  // PyTorch's pipelines receive two greetings into one tensor
  options.channels = 1, options.staging_bytes = 16 << 10;  // these go unused
  check(MP(communicator_new)(context, team, &options, &communicator));
  streams = std::make_unique<Streams>(job->transport, gpu);
  rank = MP(team_rank)(team);
}

void ncclComm::settle(Failure outcome) {
  outcome_ = std::move(outcome);
  settled_ = true;
}

Failure ncclComm::state() const { return settled_ ? outcome_ : Failure{ncclInProgress, ""}; }

void ncclComm::require_ready() const {
  require(settled_,
          "the communicator is not ready: wait until ncclCommGetAsyncError no longer gives "
          "ncclInProgress",
          ncclInvalidUsage);
  if (outcome_.result != ncclSuccess) throw outcome_;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return guard([&] {
    require(comm && error, "the communicator or the pointer for the result is NULL");
    *error = report(comm->state());
    if (*error == ncclSuccess)
      *error = guard([&] { check(MP(communicator_err)(comm->communicator)); });
    if (*error == ncclRemoteError) comm->told_of_failure = true;
  });
}

static ncclResult_t tell(ncclComm_t comm, int* answer, const int ncclComm::* field) {
  return guard([&] {
    require(answer, "the pointer for the result is NULL");
    *answer = ready(comm).*field;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return tell(comm, size, &ncclComm::size); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return tell(comm, rank, &ncclComm::rank);
}
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) { return tell(comm, gpu, &ncclComm::gpu); }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return guard([&] { check(ready(comm).streams->sync(MP_BACKGROUND)); });
}

// A failure is returned only if it may have spoilt a call that the program took for good.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const std::unique_ptr<ncclComm> owned(comm);
  if (!comm || comm->state().result != ncclSuccess) return ncclSuccess;
  const ncclResult_t result = ncclCommFinalize(comm);
  return comm->told_of_failure ? ncclSuccess : result;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  return guard([&] {
    check(MP(communicator_abort)(ready(comm).communicator, "the program called ncclCommRevoke"));
    comm->streams->sync(MP_BACKGROUND);
    comm->told_of_failure = true;
  });
}

// Programs also abort when their work is done, while other members may still be finishing theirs.
// So those hear of it only if this rank has a call under way.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::unique_ptr<ncclComm> owned(comm);
  if (!comm || comm->state().result != ncclSuccess) return ncclSuccess;
  return guard([&] {
    MP(transport_hurry)(comm->job->transport);  // the peers may be cut off
    if (comm->streams->are_idle()) return;
    MP(communicator_abort)(comm->communicator, "the program called ncclCommAbort");
    comm->streams->sync(MP_BACKGROUND);
  });
}
