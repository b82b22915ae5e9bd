// RUN: husk-opt %s --husk-desugar --split-input-file --verify-diagnostics | FileCheck %s

!a = !husk.object<@A>
!t = !husk.tensor<2xf32>
husk.class @Tensor {}
husk.class @A {}
husk.instance @a of @A : !a {"w" = @w}
husk.instance @w of @Tensor : !t {}

// CHECK: husk.writeback @a {"w" = #husk.result<0>}
// CHECK-LABEL: @entry_becomes_a_result
// CHECK-SAME: (%[[C:.*]]: i1 {{.*}}, %[[W:[^:]*]]: !husk.tensor
// CHECK-NEXT: %[[JOINED:.*]] = scf.if %[[C]]
// CHECK-NEXT:   %[[SINE:.*]] = husk.op "aten::sin"(%[[W]])
// CHECK-NEXT:   scf.yield %[[SINE]]
// CHECK-NEXT: else
// CHECK-NEXT:   scf.yield %[[W]]
// CHECK: return %[[JOINED]]
func.func @entry_becomes_a_result(%a: !a {husk.instance = @a}, %c: i1) -> !t {
  scf.if %c {
    %0 = husk.getattr %a "w" : (!a) -> !t
    %1 = husk.op "aten::sin"(%0) : (!t) -> !t
    husk.setattr %a "w" = %1 : (!a, !t) -> ()
  }
  %2 = husk.getattr %a "w" : (!a) -> !t
  return %2 : !t
}

// -----

!a = !husk.object<@A>
husk.class @A {}

// The loop carries "sum", which the branch inside it changes, but not "step".
// CHECK-LABEL: @branch_in_a_loop
// CHECK-SAME: (%[[N:[^:]*]]: i64 {{.*}}, %[[STEP:[^:]*]]: i64 {{.*}}, %[[C:[^:]*]]: i1
// CHECK-NEXT: %[[TOTAL:.*]] = scf.for {{.*}} iter_args(%[[SUM:[^ ]*]] = %[[N]]) -> (i64)
// CHECK-NEXT:   %[[NEXT:.*]] = scf.if %[[C]]
// CHECK-NEXT:     %[[MORE:.*]] = arith.addi %[[SUM]], %[[STEP]]
// CHECK-NEXT:     scf.yield %[[MORE]]
// CHECK-NEXT:   else
// CHECK-NEXT:     scf.yield %[[SUM]]
// CHECK:        scf.yield %[[NEXT]]
// CHECK: return %[[TOTAL]]
func.func @branch_in_a_loop(%n: i64, %step: i64, %c: i1) -> i64 {
  %a = husk.new : !a
  husk.setattr %a "sum" = %n : (!a, i64) -> ()
  husk.setattr %a "step" = %step : (!a, i64) -> ()
  %same = scf.for %i = %step to %n step %step iter_args(%b = %a) -> (!a) : i64 {
    scf.if %c {
      %0 = husk.getattr %b "sum" : (!a) -> i64
      %1 = husk.getattr %a "step" : (!a) -> i64
      %2 = arith.addi %0, %1 : i64
      husk.setattr %a "sum" = %2 : (!a, i64) -> ()
      husk.setattr %a "unread" = %2 : (!a, i64) -> ()
    }
    scf.yield %b : !a
  }
  %3 = husk.getattr %same "sum" : (!a) -> i64
  return %3 : i64
}

// -----

!a = !husk.object<@A>
husk.class @A {}

// "b" changes only once "a" has, which takes a second look at the body.
// CHECK-LABEL: @shift_register
// CHECK: %[[LAST:.*]]:2 = scf.for %[[I:[^ ]*]] = {{.*}} iter_args(%[[A:[^ ]*]] = {{.*}}, %{{.*}} =
// CHECK-NEXT: scf.yield %[[I]], %[[A]]
// CHECK: return %[[LAST]]#1
func.func @shift_register(%n: i64) -> i64 {
  %o = husk.new : !a
  husk.setattr %o "a" = %n : (!a, i64) -> ()
  husk.setattr %o "b" = %n : (!a, i64) -> ()
  scf.for %i = %n to %n step %n : i64 {
    %0 = husk.getattr %o "a" : (!a) -> i64
    husk.setattr %o "b" = %0 : (!a, i64) -> ()
    husk.setattr %o "a" = %i : (!a, i64) -> ()
  }
  %1 = husk.getattr %o "b" : (!a) -> i64
  return %1 : i64
}

// -----

!a = !husk.object<@A>
husk.class @A {}

// CHECK-LABEL: @known_branch_and_possible_error
// CHECK-SAME: (%[[N:[^:]*]]: i64 {{.*}}, %[[C:[^:]*]]: i1
// CHECK: scf.if %[[C]] {
// CHECK-NEXT: husk.raise "AttributeError"("'A' object has no attribute 'k'")
// CHECK: return %[[N]]
func.func @known_branch_and_possible_error(%n: i64, %c: i1) -> i64 {
  %a = husk.new : !a
  %has = husk.hasattr %a "k" : (!a) -> i1
  %0 = scf.if %has -> i64 {
    %1 = husk.getattr %a "k" : (!a) -> i64
    scf.yield %1 : i64
  } else {
    scf.yield %n : i64
  }
  scf.if %c {
    husk.delattr %a "k" : (!a) -> ()
  }
  return %0 : i64
}

// -----

!a = !husk.object<@A>
husk.class @A {}
func.func @present_on_one_path(%c: i1) {
  %a = husk.new : !a
  // expected-note @below {{the paths join here}}
  scf.if %c {
    husk.setattr %a "k" = %c : (!a, i1) -> ()
  }
  // expected-error @below {{the entry "k" depends on a run-time condition}}
  %0 = husk.hasattr %a "k" : (!a) -> i1
  return
}

// -----

!a = !husk.object<@A>
husk.class @A {}
func.func @one_of_two_objects(%c: i1) {
  %a = husk.new : !a
  %b = husk.new : !a
  // expected-error @below {{the object that this gives depends on a run-time condition}}
  // expected-note @below {{the paths join here}}
  %0 = scf.if %c -> !a {
    scf.yield %a : !a
  } else {
    scf.yield %b : !a
  }
  return
}
