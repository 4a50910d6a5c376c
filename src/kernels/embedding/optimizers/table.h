#pragma once

// The one list of optimizers. It calls X(the enumerator of `OptimizerKind`, the rule's class).

#include "kernels/embedding/optimizers/adadelta.h"
#include "kernels/embedding/optimizers/adagrad.h"
#include "kernels/embedding/optimizers/adam.h"
#include "kernels/embedding/optimizers/ftrl.h"
#include "kernels/embedding/optimizers/lamb.h"
#include "kernels/embedding/optimizers/lars.h"
#include "kernels/embedding/optimizers/partial_rowwise_adam.h"
#include "kernels/embedding/optimizers/rmsprop.h"
#include "kernels/embedding/optimizers/rowwise_adagrad.h"
#include "kernels/embedding/optimizers/sgd.h"

#define OPSMITH_FOR_EACH_OPTIMIZER(X)                     \
  X(sgd, optimizers::Sgd)                                 \
  X(adagrad, optimizers::Adagrad)                         \
  X(rowwise_adagrad, optimizers::RowwiseAdagrad)          \
  X(adam, optimizers::Adam)                               \
  X(partial_rowwise_adam, optimizers::PartialRowwiseAdam) \
  X(lamb, optimizers::Lamb)                               \
  X(partial_rowwise_lamb, optimizers::PartialRowwiseLamb) \
  X(lars, optimizers::Lars)                               \
  X(ftrl, optimizers::Ftrl)                               \
  X(rmsprop, optimizers::Rmsprop)                         \
  X(adadelta, optimizers::Adadelta)
