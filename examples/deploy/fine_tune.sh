#!/bin/sh
# Fine-tune the module that train.py wrote, with iree-run-module alone.
# Each run makes one call, so the state passes from run to run in a file.
set -eu

run() { iree-run-module --module=model.vmfb --device=local-sync "$@"; }

# Calls a function on the saved state. The old file is replaced only if the call succeeds.
resume() {
    name=$1
    shift
    run --function="${name}_with_state" --input="${size}xui8=@state.safetensors" \
        --output=@next.safetensors "$@"
    mv next.safetensors state.safetensors
}

run --function=get_state --output=@state.safetensors
size=$(($(wc -c < state.safetensors)))

resume set_learning_rate --input=1xf64=0.05
for _ in 1 2 3 4 5 6 7 8 9 10; do
    resume train_step --input=@x.npy --input=@y.npy --output=-
done
resume predict --input=@x.npy --output=@labels.npy
