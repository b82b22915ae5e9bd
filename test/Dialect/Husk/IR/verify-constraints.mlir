// RUN: husk-opt %s --split-input-file --verify-diagnostics

// What an op may be given, and where it may stand.

func.func @f(%n: i64) {
  // expected-error @below {{'husk.alloc' op needs 0 sizes, but has 1}}
  %y = husk.alloc(%n) : !husk.tensor<4xf32>
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @below {{'husk.assume' op operand #0 must be 1-bit signless integer}}
  "husk.assume"(%n) {message = ""} : (i64) -> ()
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>) {
  // expected-error @below {{'husk.assume_value' op attribute 'value' failed to satisfy constraint: bool attribute or 64-bit signless integer attribute or 64-bit float attribute}}
  "husk.assume_value"(%x) {value = "five", message = ""} : (!husk.tensor<4xf32>) -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{'husk.cached_property' op expects parent op 'husk.class'}}
  husk.cached_property "dense" []
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @below {{'husk.call_method' op operand #0 must be plain PyTorch tensor or Python object or Python value of any type}}
  husk.call_method %n "f"() : (i64) -> ()
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>) {
  // expected-error @below {{'husk.checkpoint' op requires zero operands}}
  "husk.checkpoint"(%x) : (!husk.tensor<4xf32>) -> ()
  return
}

// -----

husk.class @Box {}
func.func @f(%box: !husk.object<@Box>) {
  // expected-error @below {{'husk.data' op must give the tensor type of its operand, not '!husk.tensor<4xf32>'}}
  %y = husk.data %box : (!husk.object<@Box>) -> !husk.tensor<4xf32>
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @below {{'husk.delattr' op operand #0 must be plain PyTorch tensor or Python object or Python value of any type}}
  husk.delattr %n "signal" : (i64) -> ()
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>) {
  // expected-error @below {{'husk.dispatch' op result #0 must be variadic of plain PyTorch tensor or Python object or immutable Python value or 1-bit signless integer or 64-bit signless integer or 64-bit float or Python value of any type}}
  %y = husk.dispatch __torch_dispatch__ "aten.mm.default"(%x) : (!husk.tensor<4xf32>) -> vector<4xf32>
  return
}

// -----

husk.class @Box {}
func.func @f(%box: !husk.object<@Box>) {
  // expected-error @below {{'husk.erase' op attribute 'key' failed to satisfy constraint: string attribute or key of an item of a list, tuple or dict or key of the cell behind a name in `__slots__`}}
  husk.erase %box[1] : !husk.object<@Box>
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>) {
  // expected-error @below {{'husk.expect' op operand #0 must be immutable Python value or 1-bit signless integer}}
  "husk.expect"(%x) {expected = true} : (!husk.tensor<4xf32>) -> ()
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @below {{'husk.gradients' op operand #0 must be variadic of plain PyTorch tensor}}
  husk.gradients(%n) : i64
  return
}

// -----

husk.class @Box {}
func.func @f() {
  // expected-error @below {{'husk.guard' op expects parent op 'builtin.module'}}
  husk.guard @w of @Box {}
  return
}

// -----

husk.class @Box {}
func.func @f(%box: !husk.object<@Box>) {
  // expected-error @below {{'husk.hasattr' op must give one i1}}
  %y = husk.hasattr %box "signal" : (!husk.object<@Box>) -> !husk.tensor<4xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{'husk.input' op refers to @absent, which is not an instance}}
  %y = husk.input @absent : !husk.tensor<4xf32>
  return
}

// -----

husk.class @Box {}
func.func @f(%box: !husk.object<@Box>) {
  // expected-error @below {{'husk.is' op result #0 must be 1-bit signless integer}}
  %y = "husk.is"(%box, %box) : (!husk.object<@Box>, !husk.object<@Box>) -> i64
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>, %n: i64) {
  // expected-error @below {{'husk.launch' op refers to @kernels::@absent, which is not a function}}
  husk.launch @kernels::@absent() tasks %n grain %n ins(%x : !husk.tensor<4xf32>) outs(%x : !husk.tensor<4xf32>)
  return
}

// -----

func.func @f() {
  // expected-error @below {{'husk.literal' op attribute 'value' failed to satisfy constraint: immutable Python value}}
  %y = "husk.literal"() {value = 1} : () -> !husk.literal
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @below {{'husk.load' op operand #0 must be plain PyTorch tensor or Python object or Python value of any type}}
  %y = husk.load %n["signal"] : (i64) -> !husk.tensor<4xf32>
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>) {
  // expected-error @below {{'husk.map_launch' op refers to @kernels::@absent, which is not a function}}
  husk.map_launch @kernels::@absent ins(%x : !husk.tensor<4xf32>) offsets [-1] views [!husk.tensor<4xf32>] outs(%x : !husk.tensor<4xf32>)
  return
}

// -----

func.func @f() {
  // expected-error @below {{'husk.property' op expects parent op 'husk.class'}}
  husk.property "gain" get []
  return
}

// -----

func.func @f() {
  // expected-error @below {{'husk.raise' op attribute 'exception' failed to satisfy constraint: string attribute}}
  "husk.raise"() {exception = 1, message = ""} : () -> ()
  return
}

// -----

husk.class @Box {}
func.func @f() {
  // expected-error @below {{'husk.rebuild' op expects parent op 'builtin.module'}}
  husk.rebuild @new of @Box
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>, %n: i64) {
  // expected-error @below {{'husk.setattr' op operand #0 must be plain PyTorch tensor or Python object or Python value of any type}}
  husk.setattr %n "signal" = %x : (i64, !husk.tensor<4xf32>) -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{'husk.slot' op expects parent op 'husk.class'}}
  husk.slot "offset" = #husk.slot<"Box.offset">
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>, %n: i64) {
  // expected-error @below {{'husk.store' op operand #0 must be plain PyTorch tensor or Python object or Python value of any type}}
  husk.store %n["signal"] = %x : i64, !husk.tensor<4xf32>
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>) {
  // expected-error @below {{'husk.tangents' op has 1 outputs, but 2 results}}
  %a, %b = husk.tangents(%x) : (!husk.tensor<4xf32>) -> (!husk.tensor<4xf32>, !husk.tensor<4xf32>)
  return
}

// -----

func.func @f(%x: !husk.tensor<4xf32>) {
  // expected-error @below {{'husk.try' op needs regions that yield ('!husk.tensor<4xf32>')}}
  %y = husk.try { husk.yield %x : !husk.tensor<4xf32> } except "KeyError" { ^bb0(%error: !husk.literal): husk.yield } : !husk.tensor<4xf32>
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @below {{'husk.vars' op operand #0 must be plain PyTorch tensor or Python object or Python value of any type}}
  %y = husk.vars %n : i64
  return
}

// -----

func.func @f() {
  // expected-error @below {{'husk.writeback' op expects parent op 'builtin.module'}}
  husk.writeback @w {}
  return
}

// -----

func.func @f() {
  // expected-error @below {{'husk.yield' op expects parent op to be one of 'husk.try, husk.map, husk.group, husk.decode'}}
  scf.execute_region { husk.yield }
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @below {{'husk.getattr' op operand #0 must be plain PyTorch tensor or Python object}}
  %y = husk.getattr %n "signal" : (i64) -> !husk.any
  return
}
