// The engine: token ids in, token ids out. Link ampflash::engine; docs/install.md lists what is public.
#pragma once

#include "engine/engine.h"
