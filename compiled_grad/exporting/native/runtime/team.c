// ---- The threads that share a kernel's workgroups: the caller, and helpers that stay awake between kernels. ----
// The caller waits only for workgroups that a helper has begun, never for a helper to come.

enum { CG_MOST_THREADS = 32, CG_PATIENCE = 16384 };  // polls, after which a helper sleeps: about a millisecond

struct cg_helper {
  struct cg_team *team;
  int number;
  cg_thread thread;
};

struct cg_team {
  int64_t unclaimed;  // a bit for each workgroup
  int64_t unfinished, workgroups, needs_rousing, is_stopping;
  cg_task task;
  void *job;
  int threads;
  long process;  // a forked one has none of the helpers
  cg_mutex mutex;
  cg_condition condition;
  struct cg_helper helpers[CG_MOST_THREADS];  // from 1
};

// The core goes to others only after a long wait, since they may keep it for milliseconds.
static void cg_pause(unsigned polls) {
  cg_relax();
  if (polls % 512 == 0) cg_yield();
}

// Runs workgroups until all are claimed, and says whether there were any. Each thread starts at its own place,
// so it meets the same data in kernel after kernel. A claim is always of the present kernel, however late.
static bool cg_take(struct cg_team *team, int me) {
  int64_t open = cg_atomic_load(&team->unclaimed);
  if (!open) return false;
  int32_t number = (int32_t)(me * cg_atomic_load(&team->workgroups) / team->threads);
  for (; open; number = (number + 1) % 63, open = cg_atomic_load(&team->unclaimed)) {
    int64_t bit = (int64_t)1 << number;
    if (open & bit && cg_atomic_and(&team->unclaimed, ~bit) & bit) {
      team->task(team->job, number);
      cg_atomic_add(&team->unfinished, -1);
    }
  }
  return true;
}

static void cg_help(void *argument) {
  struct cg_helper *helper = argument;
  struct cg_team *team = helper->team;
  cg_set_float_mode(CG_FLOAT_MODE);
  while (!cg_atomic_load(&team->is_stopping)) {
    cg_lock(&team->mutex);
    cg_atomic_store(&team->needs_rousing, 1);
    if (!cg_atomic_load(&team->unclaimed) && !cg_atomic_load(&team->is_stopping)) {
      cg_wait(&team->condition, &team->mutex);
    }
    cg_unlock(&team->mutex);
    for (unsigned polls = 1; polls < CG_PATIENCE && !cg_atomic_load(&team->is_stopping); polls++) {
      if (cg_take(team, helper->number)) polls = 1;
      cg_pause(polls);
    }
  }
}

static void cg_rouse(struct cg_team *team) {
  if (team->process != cg_process()) return;
  cg_lock(&team->mutex);
  cg_atomic_store(&team->needs_rousing, 0);
  cg_unlock(&team->mutex);
  cg_wake(&team->condition);
}

static void cg_share(struct cg_team *team, cg_task task, void *job, int32_t count) {
  if (!team) {
    for (int32_t number = 0; number < count; number++) task(job, number);
    return;
  }
  team->task = task;
  team->job = job;
  cg_atomic_store(&team->workgroups, count);
  cg_atomic_store(&team->unfinished, count);
  cg_atomic_store(&team->unclaimed, ((int64_t)1 << count) - 1);
  if (cg_atomic_load(&team->needs_rousing)) cg_rouse(team);
  cg_take(team, 0);
  for (unsigned polls = 1; cg_atomic_load(&team->unfinished); polls++) cg_pause(polls);
}

// `threads` of them have been started, the caller included.
static void cg_disband(struct cg_team *team, int threads) {
  if (team->process == cg_process()) {
    cg_atomic_store(&team->is_stopping, 1);
    cg_rouse(team);
    for (int i = 1; i < threads; i++) cg_join(team->helpers[i].thread);
    cg_condition_destroy(&team->condition);
    cg_mutex_destroy(&team->mutex);
  }
  free(team);
}

// NULL if the system refuses.
static struct cg_team *cg_new_team(int threads) {
  struct cg_team *team = calloc(1, sizeof *team);
  if (!team) return NULL;
  team->threads = threads < CG_MOST_THREADS ? threads : CG_MOST_THREADS;
  team->process = cg_process();
  cg_mutex_init(&team->mutex);
  cg_condition_init(&team->condition);
  for (int i = 1; i < team->threads; i++) {
    team->helpers[i].team = team;
    team->helpers[i].number = i;
    if (!cg_start(&team->helpers[i].thread, &team->helpers[i])) {
      cg_disband(team, i);
      return NULL;
    }
  }
  return team;
}
