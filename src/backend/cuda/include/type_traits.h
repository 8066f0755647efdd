// Stands in for <cuda/std/type_traits>, with the names that TVM's kernels take from it.
#pragma once

namespace cuda::std {
template <bool Value> struct bool_constant { static constexpr bool value = Value; };

template <class A, class B> inline constexpr bool is_same_v = false;
template <class A> inline constexpr bool is_same_v<A, A> = true;
template <class A, class B> struct is_same : bool_constant<is_same_v<A, B>> {};

template <class T, class... Choices>
struct is_one_of : bool_constant<(is_same_v<const volatile T, const volatile Choices> || ...)> {};

template <class T> struct is_floating_point : is_one_of<T, float, double, long double> {};
template <class T>
struct is_unsigned
    : is_one_of<T, bool, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long> {};
template <class T>
struct is_signed
    : is_one_of<T, char, signed char, short, int, long, long long, float, double, long double> {};
template <class T>
struct is_integral
    : bool_constant<(is_signed<T>::value || is_unsigned<T>::value) && !is_floating_point<T>::value> {};

template <bool Condition, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };

template <bool Condition, class Then, class Else> struct conditional { using type = Then; };
template <class Then, class Else> struct conditional<false, Then, Else> { using type = Else; };
}  // namespace cuda::std
