// Written by compiled_grad.

/** Converted to the argument's dtype, which must be able to hold them. A lone number is a tensor of one element. */
export type Numbers = number | bigint | boolean | ReadonlyArray<number | bigint | boolean>;

/** A file: its bytes, or where to get them. In Node, a string is a path. */
export type Source = string | URL | ArrayBuffer | ArrayBufferView;

export type Tensor =
  | Float32Array | Float64Array | BigInt64Array | Int32Array | Int16Array | Int8Array | Uint8Array | Uint16Array;

/**
 * An instance has a state of its own. The model's functions take any dynamic sizes, then their arguments.
 * A tensor is a dense, row-major array, and a float16 or a bfloat16 is passed as its bits.
 * A call that throws changes nothing.
 */
export interface Instance {
  /** Copies of the state, or of only the parameters that require grad. */
  state(options?: { trainable?: boolean }): Map<string, Tensor>;
  /** The same, as a safetensors file. */
  save_state(options?: { trainable?: boolean }): Uint8Array;
  /** Restores the state from a safetensors file. Unless `strict`, tensors may be left out. */
  load_state(file: ArrayBuffer | ArrayBufferView, options?: { strict?: boolean }): void;

$methods
}

/** `weights` is a safetensors file with the whole state. Both files are by default those of the export. */
export function create(options?: { weights?: Source; wasm?: Source }): Promise<Instance>;
