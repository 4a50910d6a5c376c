#pragma once

// The one list of optimizers. It calls X(the enumerator of `OptimizerKind`, the rule's class).

#include "kernels/embedding/optimizers/adagrad.h"
#include "kernels/embedding/optimizers/adam.h"
#include "kernels/embedding/optimizers/rowwise_adagrad.h"
#include "kernels/embedding/optimizers/sgd.h"

#define OPSMITH_FOR_EACH_OPTIMIZER(X)            \
  X(sgd, optimizers::Sgd)                        \
  X(adagrad, optimizers::Adagrad)                \
  X(rowwise_adagrad, optimizers::RowwiseAdagrad) \
  X(adam, optimizers::Adam)
