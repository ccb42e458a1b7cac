"""The C++ side: a header that declares the kernels, and chunks that register them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence

from endospore.opgen import value_types
from endospore.opgen.functions import Overload
from endospore.opgen.operators import Argument, OperatorSpec
from endospore.opgen.schema import schema

_HEADER = """\
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

// Define each of these. Another device's than the CPU's are needed only if its OPGEN_WITH_ macro is set.
namespace {namespace}_kernels {{

{declarations}

}}  // namespace {namespace}_kernels
"""

_CHUNK = """\
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "kernels.h"

namespace {namespace}_bindings {{
{autograd}
}}  // namespace {namespace}_bindings

TORCH_LIBRARY_FRAGMENT({namespace}, m) {{
{definitions}
}}
"""

_AUTOGRAD_DECLARATION = (
    "void autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack)"
)

_AUTOGRAD = """\
// A call that needs no gradient goes straight on to its kernel. One that does goes to a twin in Python, which
// runs the same kernel and takes the gradient from the fallback.
{declaration} {{
  const auto& formals = op.schema().arguments();
  const auto actuals = torch::jit::last(*stack, formals.size());
  const auto each_tensor = [](const c10::IValue& value, const auto& visit) {{
    if (value.isTensor()) {{
      visit(value.toTensor());
    }} else if (value.isTensorList()) {{
      for (const auto& item : value.toListRef()) visit(item.toTensor());
    }}
  }};
  bool needs_gradient = false;
  const bool recording = c10::GradMode::is_enabled();
  for (const auto& value : actuals) {{
    each_tensor(value, [&](const at::Tensor& tensor) {{
      if (!tensor.defined()) return;
      needs_gradient |= (recording && tensor.requires_grad()) || tensor._fw_grad(0).defined();
    }});
  }}
  if (needs_gradient) {{
    const auto& [name, overload] = op.operator_name();
    const std::string twin = "{namespace}::_autograd_" + name.substr(name.find("::") + 2);
    c10::Dispatcher::singleton().findSchemaOrThrow(twin.c_str(), overload.c_str()).callBoxed(stack);
    return;
  }}
  for (size_t at = 0; at < formals.size(); ++at) {{
    if (formals[at].alias_info() && formals[at].alias_info()->isWrite()) {{
      each_tensor(actuals[at], [](const at::Tensor& tensor) {{
        if (tensor.defined() && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
      }});
    }}
  }}
  at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}}"""


def fingerprint(native: Sequence[Overload]) -> str:
    """The name of an operator that only a library built from these very overloads has."""
    facts = [
        (schema(overload), [overload.operator.kernel(d) for d in overload.native]) for overload in native
    ]
    return f"_built_{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def files(native: Sequence[Overload], namespace: str, chunk_size: int) -> dict[str, str]:
    declarations = {_declaration(overload.operator, d): None for overload in native for d in overload.native}
    found = {"kernels.h": _HEADER.format(namespace=namespace, declarations="\n".join(declarations))}
    for number, start in enumerate(range(0, len(native), chunk_size)):
        chunk = native[start : start + chunk_size]
        definitions = [f'  m.def("{_escaped(schema(overload))}");' for overload in chunk]
        autograd = f"{_AUTOGRAD_DECLARATION};"
        if number == 0:
            definitions.append(f'  m.def("{fingerprint(native)}() -> ()");')
            autograd = _AUTOGRAD.format(namespace=namespace, declaration=_AUTOGRAD_DECLARATION)
        parts = [_CHUNK.format(namespace=namespace, autograd=autograd, definitions="\n".join(definitions))]
        boxed = f"torch::CppFunction::makeFromBoxedFunction<&{namespace}_bindings::autograd>()"
        parts.append(_registrations(namespace, "Autograd", {overload.name: boxed for overload in chunk}))
        for device in sorted(set(itertools.chain.from_iterable(overload.native for overload in chunk))):
            kernels = {
                o.name: f"&{namespace}_kernels::{o.operator.kernel(device)}"
                for o in chunk
                if device in o.native
            }
            block = _registrations(namespace, device, kernels)
            parts.append(block if device == "CPU" else f"#ifdef OPGEN_WITH_{device.upper()}\n{block}#endif\n")
        found[f"bindings_{number}.cpp"] = "\n".join(parts)
    return found


def _escaped(text: str) -> str:
    return text.replace('"', '\\"')


def _registrations(namespace: str, key: str, kernels: dict[str, str]) -> str:
    lines = "".join(f'  m.impl("{name}", {kernel});\n' for name, kernel in kernels.items())
    return f"TORCH_LIBRARY_IMPL({namespace}, {key}, m) {{\n{lines}}}\n"


def _declaration(operator: OperatorSpec, device: str) -> str:
    """Arguments are named in comments, so that no name can be one of C++'s keywords or macros."""
    returned = [str(kind.cpp_result) for kind in operator.returned]
    result = (
        returned[0] if len(returned) == 1 else f"std::tuple<{', '.join(returned)}>" if returned else "void"
    )
    parameters = ", ".join(f"{_parameter(argument)} /*{argument.name}*/" for argument in operator.arguments)
    return f"{result} {operator.kernel(device)}({parameters});"


def _parameter(argument: Argument) -> str:
    spelled = argument.type.cpp
    if not argument.optional:
        return spelled
    if argument.type is value_types.INTS:
        return "at::OptionalIntArrayRef"
    if argument.type.element is value_types.TENSOR:
        return "const std::optional<std::vector<at::Tensor>>&"
    if argument.type.element is value_types.NUMBER:
        return "const std::optional<std::vector<at::Scalar>>&"
    bare = spelled.removeprefix("const ").removesuffix("&")
    return f"std::optional<{bare}>" if bare == spelled else f"const std::optional<{bare}>&"
