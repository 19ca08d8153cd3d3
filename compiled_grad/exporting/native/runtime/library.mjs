// Written by compiled_grad. A model as WebAssembly, for Node and browsers. The .d.mts file describes it.
// MODULE, at the end, has the model's tables.

const ALIGNMENT = 64;
const PAGE_BYTES = 1 << 16;
const [IN_FILE, ZEROS] = [-1, -2]; // for a slot whose first contents are not in the data
const [SLOTS, DATA, WORDS, WORK, SAVED, FRAME_POINTERS] = [0, 1, 2, 3, 4, 7]; // in the frame
const [AT_START, ON_NEW_STATE, FIRST_FUNCTION] = [0, 1, 2]; // among the entries
const ARRAYS = {
  BOOL: Uint8Array, U8: Uint8Array, I8: Int8Array, I16: Int16Array, I32: Int32Array, I64: BigInt64Array,
  F16: Uint16Array, BF16: Uint16Array, F32: Float32Array, F64: Float64Array,
};

export async function create(options = {}) {
  const beside = (name) => new URL(name, import.meta.url);
  const wasm = only(options, "wasm", "weights").wasm ?? beside(MODULE.wasm);
  const weights = options.weights ?? (MODULE.weights && beside(MODULE.weights));
  const [code, file] = await Promise.all([read(wasm), weights === null ? null : read(weights)]);
  const machine = new Machine((await WebAssembly.instantiate(code)).instance.exports, file);
  const methods = MODULE.functions.map(({ name }, number) => [name, (...given) => machine.call(number, given)]);
  const layout = (options) => (only(options, "trainable").trainable ? MODULE.trainable : MODULE.state);
  return {
    ...Object.fromEntries(methods),
    state: (options = {}) => machine.state(layout(options)),
    save_state: (options = {}) => machine.save(layout(options)),
    load_state: (file, options = {}) => machine.load(bytesOf(file), only(options, "strict").strict ?? true),
  };
}

function only(options, ...known) {
  if (options?.constructor !== Object || Object.keys(options).some((key) => !known.includes(key))) {
    throw new TypeError(`the options are an object with at most these keys: ${known.join(", ")}`);
  }
  return options;
}

async function read(source) {
  if (typeof source !== "string" && !(source instanceof URL)) return bytesOf(source);
  if (globalThis.process?.versions?.node && (typeof source === "string" || source.protocol === "file:")) {
    const name = "node:fs/promises"; // in a variable, which a bundler for browsers leaves alone
    return (await import(/* webpackIgnore: true */ /* @vite-ignore */ name)).readFile(source);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`${source}: ${response.status} ${response.statusText}`);
  return new Uint8Array(await response.arrayBuffer());
}

function bytesOf(data) {
  if (ArrayBuffer.isView(data)) return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  if (data instanceof ArrayBuffer) return new Uint8Array(data);
  throw new TypeError("a file's bytes are an ArrayBuffer or a typed array");
}

// One instance of the WebAssembly, and the use of its memory.
class Machine {
  constructor(exports, weights) {
    if (!exports[MODULE.symbols.table]) throw new Error("the .wasm file is of another export than this script");
    const [table, data] = [MODULE.symbols.table, MODULE.symbols.data].map((name) => exports[name].value);
    this.memory = exports.memory;
    this.top = exports.__heap_base.value;
    this.data = data;
    const indices = new Uint32Array(this.memory.buffer, table, FIRST_FUNCTION + MODULE.functions.length);
    this.entries = Array.from(indices, (index) => exports.__indirect_function_table.get(index));
    this.frame = this.allocate(4 * FRAME_POINTERS);
    this.sizes = this.allocate(8 * Math.max(...MODULE.functions.map(({ sizes }) => sizes.length)));
    this.report = this.allocate(8 * MODULE.report);
    this.slots = MODULE.slots.map(({ nbytes }) => this.allocate(nbytes));
    const addresses = this.allocate(4 * this.slots.length);
    new Uint32Array(this.memory.buffer, addresses).set(this.slots);
    this.point(SLOTS, addresses);
    this.point(DATA, data);
    this.point(WORDS, this.allocate(8 * MODULE.words));
    MODULE.slots.forEach(({ start, nbytes }, slot) => {
      if (start !== IN_FILE && start !== ZEROS) this.slot(slot).set(this.bytes(data + start, nbytes));
    });
    const block = () => ({ at: 0, nbytes: 0 });
    this.work = block();
    // A forward writes its spare, so that after a failure the backward still has the values of the call before.
    this.saved = MODULE.functions.map(block);
    this.spare = MODULE.functions.map(block);
    this.enter(AT_START, true);
    if (weights) this.load(weights, true);
  }

  // Memory that has never been used, and so is all zeros.
  allocate(nbytes) {
    const at = Math.ceil(this.top / ALIGNMENT) * ALIGNMENT;
    const pages = Math.ceil((at + nbytes + 1 - this.memory.buffer.byteLength) / PAGE_BYTES);
    try {
      if (pages > 0) this.memory.grow(pages);
    } catch (cause) {
      throw new RangeError(`out of memory for ${nbytes} bytes`, { cause });
    }
    this.top = at + nbytes;
    return at;
  }

  // WebAssembly gives no memory back. So the last block grows in place, and any other by at least a half.
  reserve(block, nbytes) {
    if (nbytes > block.nbytes && block.at + block.nbytes === this.top) {
      this.allocate(nbytes - block.nbytes);
      block.nbytes = this.top - block.at;
    } else if (nbytes > block.nbytes) {
      nbytes = Math.max(nbytes, Math.ceil(1.5 * block.nbytes));
      Object.assign(block, { at: this.allocate(nbytes), nbytes });
    }
    return block.at;
  }

  // A view lasts only until the memory grows.
  bytes(at, nbytes) {
    return new Uint8Array(this.memory.buffer, at, nbytes);
  }

  slot(number) {
    return this.bytes(this.slots[number], MODULE.slots[number].nbytes);
  }

  point(field, at) {
    new Uint32Array(this.memory.buffer, this.frame)[field] = at;
  }

  // Compiled code checks the call, writes a report, and goes on only if `runs`.
  enter(entry, runs) {
    const failure = this.entries[entry](this.frame, this.sizes, this.report, runs);
    const report = new BigInt64Array(this.memory.buffer, this.report, MODULE.report);
    if (!failure) return report;
    const [kind, text] = MODULE.failures[failure - 1];
    const message = text.replace(/^[^\n]*/, (line) => line.replaceAll("{detail}", report[0]));
    throw Object.assign(new (kind === "index" ? RangeError : Error)(message), { kind });
  }

  call(number, given) {
    const signature = MODULE.functions[number];
    const { sizes, results, written, forward } = signature;
    new BigInt64Array(this.memory.buffer, this.sizes).set(sizesOf(signature, given));
    const [, work, saved, ...spans] = Array.from(this.enter(FIRST_FUNCTION + number, false), Number);
    const tensors = argumentsOf(signature, given.slice(sizes.length), (port) => spans[2 * port + 1]);
    if (forward === number) this.point(SAVED, this.reserve(this.spare[number], saved));
    else if (forward >= 0) this.point(SAVED, this.saved[forward].at);
    this.point(WORK, this.reserve(this.work, work));
    const port = (position) => this.bytes(this.work.at + spans[2 * position], spans[2 * position + 1]);
    tensors.forEach((tensor, position) => port(position).set(bytesOf(tensor)));
    this.enter(FIRST_FUNCTION + number, true);
    if (forward === number) [this.saved[number], this.spare[number]] = [this.spare[number], this.saved[number]];
    let position = tensors.length;
    const arrays = results.map(({ array }) => new globalThis[array](port(position++).slice().buffer));
    for (const argument of written) bytesOf(tensors[argument]).set(port(position++));
    return arrays.length > 1 ? arrays : arrays[0];
  }

  state(layout) {
    const tensor = (slot) => new ARRAYS[MODULE.slots[slot].type.split("[")[0]](this.slot(slot).slice().buffer);
    return new Map(layout.slots.map((slot) => [MODULE.slots[slot].name, tensor(slot)]));
  }

  save(layout) {
    const parts = [this.bytes(this.data + layout.start, layout.nbytes), ...layout.slots.map((x) => this.slot(x))];
    const file = new Uint8Array(parts.reduce((total, part) => total + part.length, 0));
    let at = 0;
    for (const part of parts) {
      file.set(part, at);
      at += part.length;
    }
    return file;
  }

  // An empty cache may always be left out.
  load(file, whole) {
    const found = findTensors(file);
    const absent = whole ? MODULE.state.slots.filter((slot) => !found.has(slot)) : [];
    const missing = absent.map((slot) => MODULE.slots[slot]).find(({ start }) => start !== ZEROS);
    if (missing) throw new Error(`the file lacks \`${missing.name}\` of the module's state`);
    for (const [slot, bytes] of found) this.slot(slot).set(bytes);
    for (const slot of absent) this.slot(slot).fill(0);
    this.enter(ON_NEW_STATE, true);
  }
}

function sizesOf({ name, sizes, arguments: tensors }, given) {
  if (given.length !== sizes.length + tensors.length) {
    throw new TypeError(`\`${name}\` takes (${[...sizes, ...tensors.map((x) => x.name)].join(", ")})`);
  }
  return sizes.map((size, position) => {
    const value = typeof given[position] === "bigint" ? Number(given[position]) : given[position];
    if (!Number.isSafeInteger(value)) throw new TypeError(`the size \`${size}\` of \`${name}\` must be an integer`);
    return BigInt(value);
  });
}

function argumentsOf({ name, arguments: specs, written }, given, nbytes) {
  const tensors = specs.map((spec, port) => {
    const what = `\`${spec.name}\` of \`${name}\``;
    const count = nbytes(port) / globalThis[spec.array].BYTES_PER_ELEMENT;
    const isOneRate = name === "set_learning_rate" && typeof given[port] === "number";
    const tensor = toTensor(isOneRate ? Array(count).fill(given[port]) : given[port], spec, what, written.includes(port));
    if (tensor.length !== count) throw new TypeError(`${what} must have ${count} elements, and has ${tensor.length}`);
    return tensor;
  });
  for (const port of written) {
    if (tensors.some((other, position) => position !== port && overlap(other, tensors[port]))) {
      throw new TypeError(`\`${name}\` writes to \`${specs[port].name}\`, which must not share memory with another argument`);
    }
  }
  return tensors;
}

// A typed array must be of the very type. Plain numbers take it, unless that would change an integer.
function toTensor(value, { dtype, array }, what, isWritten) {
  if (ArrayBuffer.isView(value) && value[Symbol.toStringTag] === array) return value;
  const numbers = Array.isArray(value) ? Array.from(value) : [value];
  const isPlain = numbers.every((x) => ["number", "bigint", "boolean"].includes(typeof x));
  if (!isPlain || isWritten || dtype.endsWith("float16")) throw new TypeError(`${what} must be a ${array}`);
  if (dtype.startsWith("float")) return globalThis[array].from(numbers, Number);
  const fits = (x) => typeof x !== "number" || Number.isSafeInteger(x);
  const tensor = numbers.every(fits) && globalThis[array].from(numbers, dtype === "int64" ? BigInt : Number);
  if (!tensor || tensor.some((x, i) => x != numbers[i] || (dtype === "bool" && x > 1))) {
    throw new TypeError(`${what} has a number that is no ${dtype}`);
  }
  return tensor;
}

function overlap(a, b) {
  const stop = Math.min(a.byteOffset + a.byteLength, b.byteOffset + b.byteLength);
  return a.buffer === b.buffer && Math.max(a.byteOffset, b.byteOffset) < stop;
}

// The bytes of each slot that a safetensors file has.
function findTensors(file) {
  const broken = (cause) => new Error("the file is not a whole safetensors file", { cause });
  let body, entries, ties;
  try {
    const end = 8 + Number(new DataView(file.buffer, file.byteOffset, file.length).getBigUint64(0, true));
    const { __metadata__, ...header } = JSON.parse(new TextDecoder().decode(file.subarray(8, end)));
    if (end > file.length || file[8] !== "{".charCodeAt()) throw broken();
    body = file.subarray(end);
    // The metadata may tie further names to the one that a tensor is stored under.
    ties = Object.entries(__metadata__ ?? {}).filter(([name]) => !Object.hasOwn(header, name));
    entries = Object.entries(header).map(([name, { dtype, shape, data_offsets: [start, stop] }]) => (
      { name, type: dtype + JSON.stringify(shape), start, stop }
    ));
  } catch (cause) {
    throw broken(cause);
  }
  const slots = new Map(MODULE.state.slots.map((slot) => [MODULE.slots[slot].name, slot]));
  const found = new Map();
  let at = 0;
  for (const { name, type, start, stop } of entries.sort((a, b) => a.start - b.start || a.stop - b.stop)) {
    const names = [name, ...ties.filter(([, home]) => home === name).map(([x]) => x)].filter((x) => slots.has(x));
    if (!names.length && !MODULE.unused.includes(name)) {
      throw new Error(`the file has \`${name}\`, which the module's state has not`);
    }
    if (start !== at || !(start <= stop)) throw broken();
    for (const known of names) {
      const slot = MODULE.slots[slots.get(known)];
      if (type !== slot.type && type !== slot.saved_type) {
        throw new Error(`\`${known}\` of the file must be ${slot.saved_type}, and is ${type}`);
      }
      if (stop !== at + slot.nbytes) throw broken();
      found.set(slots.get(known), body.subarray(start, stop));
    }
    at = stop;
  }
  if (at !== body.length) throw broken();
  return found;
}
