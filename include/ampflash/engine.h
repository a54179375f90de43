// The engine: token ids in, token ids out. Link ampflash::engine; docs/cpp.md lists what is public.
#pragma once

#include "engine/engine.h"
