#pragma once

#include <detddp/adapters.h>
#include <detddp/batch.h>
#include <detddp/checkpoint.h>
#include <detddp/collectives.h>
#include <detddp/data_loader.h>
#include <detddp/ddp.h>
#include <detddp/digest.h>
#include <detddp/error.h>
#include <detddp/generator.h>
#include <detddp/job.h>
#include <detddp/loss.h>
#include <detddp/metrics.h>
#include <detddp/random_scope.h>
#include <detddp/replica.h>
#include <detddp/sampler.h>
#include <detddp/stop_signal.h>
